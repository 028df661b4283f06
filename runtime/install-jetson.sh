#!/usr/bin/env bash
# Install edgefsl on a Jetson, into a virtual environment that keeps JetPack's TensorRT and OpenCV.
set -euo pipefail

usage="usage: $0 [--venv DIR] [--service] [--dry-run]
  --venv DIR   where to install (default: ~/.local/share/edgefsl/venv)
  --service    also start \`edgefsl run\` at every boot, as a systemd service of this user
  --dry-run    print the commands, and change nothing"

here=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-/usr/bin/python3}
venv=$HOME/.local/share/edgefsl/venv
service=false
dry=false

fail() { echo "error: $*" >&2; exit 1; }
run() { printf '+'; printf ' %q' "$@"; echo; $dry || "$@"; }

while [ $# -gt 0 ]; do
    case $1 in
        --venv) [ $# -gt 1 ] || { echo "$usage" >&2; exit 2; }; venv=$(realpath -m "$2"); shift ;;
        --service) service=true ;;
        --dry-run) dry=true ;;
        -h | --help) echo "$usage"; exit ;;
        *) echo "$usage" >&2; exit 2 ;;
    esac
    shift
done

"$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    fail "edgefsl needs Python 3.10, which came with JetPack 6. On JetPack 5, use the C++ runner: see docs/jetson.md."
"$python" -c 'import tensorrt' ||
    fail "$python cannot import tensorrt; its error is above. If the module is missing: sudo apt install nvidia-jetpack
If libnvdla_compiler.so is missing: sudo apt install nvidia-l4t-dla-compiler"
# -s ignores ~/.local, whose NumPy may be too new for JetPack's OpenCV. The virtual environment gets its own.
"$python" -s -c 'import cv2' ||
    fail "$python cannot import cv2; its error is above. If the module is missing: sudo apt install nvidia-jetpack"
# The virtual environment would see such a wheel, and its pip cannot remove it.
wheels=$("$python" -c 'from importlib.metadata import distributions
names = "opencv-python", "opencv-python-headless", "opencv-contrib-python", "opencv-contrib-python-headless"
if wheels := [(name, wheel.locate_file("")) for name in names for wheel in distributions(name=name)]:
    import cv2
    if not cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER):
        print("\n".join(f"  {name} in {directory}" for name, directory in wheels))') ||
    fail "an OpenCV wheel shadows JetPack's and does not import. Remove it: $python -m pip uninstall opencv-python"
[ -z "$wheels" ] || fail "an OpenCV wheel without GStreamer shadows JetPack's OpenCV:
$wheels
Remove it with \`$python -m pip uninstall NAME\` (with sudo if it is outside $HOME), and run this script again."
"$python" -c 'import ensurepip' || fail "Python's venv module is missing: sudo apt install python3-venv"
if [ -e "$venv" ] && ! grep -qs 'include-system-site-packages = true' "$venv/pyvenv.cfg"; then
    fail "$venv exists, and is not a virtual environment that sees JetPack's packages. Name another with --venv."
fi

# JetPack's OpenCV works only with the NumPy that it was built against, and the bindings only with its CUDA.
numpy=$("$python" -s -c 'import numpy; print(int(numpy.__version__.split(".")[0]) + 1)')
cuda=$("$python" -c 'import ctypes
version = ctypes.c_int()
ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
print(version.value // 1000)') || fail "NVIDIA's driver does not load; its error is above. Run: sudo apt install nvidia-jetpack"

run "$python" -m venv --system-site-packages "$venv"
run "$venv/bin/pip" install --upgrade pip
run "$venv/bin/pip" install "$(dirname "$here")" "numpy<$numpy" "cuda-bindings==$cuda.*"
# The wheel has no GStreamer, and would hide JetPack's OpenCV. pip removes nothing outside the environment.
run "$venv/bin/pip" uninstall --yes opencv-python-headless opencv-python

if $service; then
    units=${XDG_CONFIG_HOME:-$HOME/.config}/systemd/user
    run mkdir -p "$units" "$HOME/.local/bin"
    [ "$(readlink "$HOME/.local/bin/edgefsl")" = "$venv/bin/edgefsl" ] || run ln -s "$venv/bin/edgefsl" "$HOME/.local/bin/"
    [ -e "$units/edgefsl.service" ] || run cp "$here/edgefsl.service" "$units/" # an edited unit is left as it is
    run loginctl enable-linger # or the service would wait for a login
    run systemctl --user daemon-reload
    run systemctl --user enable edgefsl.service
    echo "Once a class is enrolled, start the service with: systemctl --user start edgefsl"
fi

run "$venv/bin/edgefsl" doctor
echo "To use it, run: source $venv/bin/activate"
