# What several scripts share. They source it from the repository's root.
# shellcheck shell=bash

have() { command -v "$1" >/dev/null; }

fail() {
    echo "FAILED: $1" >&2
    exit 1
}

apt_is_updated=
apt_install() {
    have apt-get || return
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
    if ((EUID != 0)); then
        have sudo || return
        # With nobody at the keyboard, sudo must not wait for a password.
        if [[ -t 0 ]]; then apt=(sudo "${apt[@]}"); else apt=(sudo -n "${apt[@]}"); fi
    fi
    if [[ -z $apt_is_updated ]]; then "${apt[@]}" update && apt_is_updated=1; fi
    "${apt[@]}" install -y --no-install-recommends "$@" >/dev/null
}

# check_serves COMMAND...: starts a server of the built-in model on a free port, and asks it for code at the
# address that it suggests; and with --trace, for its page.
check_serves() (
    log=$(mktemp)
    env -u LAGUNA_API_KEY -u RUST_LOG "$@" --port 0 2>"$log" &
    server=$!
    trap 'kill "$server" 2>/dev/null || true; wait "$server" || true; rm "$log"' EXIT
    for _ in {1..600}; do
        if address=$(grep -om1 'http://127\.0\.0\.1:[0-9]*/v1/chat/completions' "$log"); then break; fi
        kill -0 "$server" 2>/dev/null || break
        sleep 0.5
    done
    [[ -n $address ]] || fail "the server did not get ready: $(cat "$log")"
    question='Write a Python function that returns the nth Fibonacci number.'
    reply=$(curl --silent --show-error --noproxy '*' --max-time 300 "$address" \
        -d "{\"messages\": [{\"role\": \"user\", \"content\": \"$question\"}]}")
    [[ $reply == *'def fibonacci'* ]] || fail "the reply has no code: $reply"
    if [[ " $* " == *" --trace "* ]]; then
        curl --silent --show-error --fail --noproxy '*' -o /dev/null "${address%/v1/*}/viewer/laguna-demo_bg.wasm" ||
            fail "the server offers no page"
    fi
    echo "Answered a request: $*"
)
