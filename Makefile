CARGO ?= cargo
PREFIX ?= /usr/local
PROFILE := release
TARGET := $(or $(CARGO_TARGET_DIR),target)
BUILT := $(TARGET)/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
GPULANE := $(BUILT)/gpulane
EXAMPLE := $(BUILT)/examples/client_server_multi_dev

.PHONY: build demo test check-release install linker

build: linker
	$(CARGO) build --locked --profile $(PROFILE) --workspace --exclude gpulane-python --bins --lib --examples

demo: build
	@if nvidia-smi --list-gpus 2>/dev/null | grep -q '^GPU'; then \
		$(EXAMPLE) --local; \
	else \
		echo "This machine has no NVIDIA GPU: running on a simulated DGX-1."; \
		$(GPULANE) sim --machine dgx1-v100 -- $(EXAMPLE) --local; \
	fi

test:
	@scripts/install-packages test
	$(CARGO) test --locked --workspace --no-fail-fast
	scripts/test-python

check-release:
	scripts/check-release

install: linker
	$(CARGO) build --locked --profile $(PROFILE) -p gpulane-cli -p gpulane-preload
	install -D -m 755 $(GPULANE) "$(DESTDIR)$(PREFIX)/bin/gpulane"
	install -D -m 644 $(BUILT)/libgpulane_preload.so "$(DESTDIR)$(PREFIX)/lib/libgpulane_preload.so"
	install -D -m 644 include/gpulane_device.cuh "$(DESTDIR)$(PREFIX)/include/gpulane_device.cuh"

linker:
	@scripts/install-packages build
