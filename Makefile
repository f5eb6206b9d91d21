CARGO ?= cargo
PREFIX ?= /usr/local
PROFILE := release
TARGET := $(or $(CARGO_TARGET_DIR),target)
BUILT := $(TARGET)/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
GPULANE := $(BUILT)/gpulane
EXAMPLE := $(BUILT)/examples/client_server_multi_dev
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
ROOT = $(DESTDIR)$(PREFIX)

.PHONY: build demo test check-release install linker

build: linker
	$(CARGO) build --locked --profile $(PROFILE) --workspace --exclude gpulane-c --exclude gpulane-python --bins --lib --examples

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
	scripts/test-c
	scripts/test-python

check-release:
	scripts/check-release

install: linker
	$(CARGO) build --locked --profile $(PROFILE) -p gpulane-cli -p gpulane-preload -p gpulane-c
	scripts/link-c-library $(BUILT)
	install -D -m 755 -t "$(ROOT)/bin" $(GPULANE)
	install -D -m 644 -t "$(ROOT)/include" include/*
	install -D -m 644 -t "$(ROOT)/lib" $(BUILT)/libgpulane_preload.so $(BUILT)/libgpulane.so.1 $(BUILT)/libgpulane.a
	ln -sf libgpulane.so.1 "$(ROOT)/lib/libgpulane.so"
	install -D -m 644 -t "$(ROOT)/lib/pkgconfig" crates/c/package/gpulane.pc
	install -D -m 644 -t "$(ROOT)/lib/cmake/gpulane" crates/c/package/*.cmake
	sed -i 's/@VERSION@/$(VERSION)/' "$(ROOT)/lib/pkgconfig/gpulane.pc" "$(ROOT)"/lib/cmake/gpulane/*version.cmake

linker:
	@scripts/install-packages build
