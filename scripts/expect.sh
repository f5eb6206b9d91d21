# shellcheck shell=bash
# For the scripts that run installed programs.

say() { printf -- '-- %s (at %d s)\n' "$*" "$SECONDS"; }

# expect TEXT COMMAND...: the command must succeed and print the text. The first line that has it is shown.
expect() {
    local output
    if ! output=$(timeout 120 "${@:2}") || [[ $output != *"$1"* ]]; then
        printf '%s\n' "$output" "FAILED: \`${*:2}\` should succeed and print \"$1\"" >&2
        exit 1
    fi
    grep -m 1 -F -- "$1" <<<"$output"
}

# find_nvcc TARGET: sets CUDACXX. Without an nvcc on the path, it installs one in that build folder.
find_nvcc() {
    CUDACXX=$(command -v "${CUDACXX:-nvcc}") && return
    CUDACXX=$1/nvcc/nvidia/cu13/bin/nvcc
    [ -e "$1/nvcc/nvidia/cu13/lib64" ] && return
    python3 -m pip install --quiet --disable-pip-version-check --no-deps --upgrade --target "$1/nvcc" \
        nvidia-{cuda-nvcc,cuda-crt,nvvm}==13.0.88 nvidia-cuda-runtime==13.0.96 nvidia-cuda-cccl==13.0.85
    ln -sfn lib "$1/nvcc/nvidia/cu13/lib64"
}
