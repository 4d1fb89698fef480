#!/usr/bin/env bash
# Adds torchvision to a test environment. The processors of Qwen-VL, Gemma 4 and Llama 4 need its transforms.
# Usage: scripts/install_test_torchvision.sh ENVIRONMENT
set -euo pipefail

"$1/bin/pip" install --quiet --no-deps --force-reinstall torchvision==0.28.0
# Its compiled operators are built for CUDA. Beside a CPU build of torch, the file that describes them fails on import.
# The transforms need neither.
if ! "$1/bin/python" -c 'import torchvision' 2>/dev/null; then
    packages=$("$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    : >"$packages/torchvision/_meta_registrations.py"
fi
