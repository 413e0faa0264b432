#!/usr/bin/env bash
# Installs the committed tree outside the checkout, as a user would, and serves MiniLM from it.
# Usage: check_install.sh wheel|git MODEL.onnx TOKENS.npz OUT.npz
# PYTHON chooses the interpreter. The dependencies are the newest that pip finds.
set -euo pipefail

how=$1 model=$(realpath -s "$2") tokens=$(realpath "$3") out=$(realpath "$4")
checkout=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'jobs -p | xargs -r kill; wait; rm -rf "$work"' EXIT
cd "$work"

"${PYTHON:-python3}" -m venv prefix
pip=(prefix/bin/pip --quiet --disable-pip-version-check)
source="git+file://$checkout"
if [[ $how == wheel ]]; then
    "${pip[@]}" wheel --no-deps --wheel-dir dist "$source"
    source=$(echo dist/gerund-*.whl)
fi
"${pip[@]}" install "$source"
test -f prefix/share/gerund/systemd/system/gerund.service

# The default socket, state and cache, in a home of their own.
mkdir -m 700 home run
unset GERUND_SOCKET PYTHONPATH XDG_STATE_HOME XDG_CONFIG_HOME XDG_CACHE_HOME
export HOME=$work/home XDG_RUNTIME_DIR=$work/run PATH=$work/prefix/bin:$PATH

gerundd &
gectl load "$model" --name minilm
gectl dump minilm --type Softmax >dump.txt &
dump=$!
# The dump sees only the requests that come after it has subscribed.
until grep -q Softmax dump.txt; do
    kill -0 $dump
    gectl infer minilm --inputs "$tokens" -o "$out"
done
gectl unload minilm
wait $dump
cat dump.txt
