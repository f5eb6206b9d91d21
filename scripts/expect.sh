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
