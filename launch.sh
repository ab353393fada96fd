#!/usr/bin/env bash
# Sets up .venv, then runs the demo, the tests or a published recipe.
set -euo pipefail
root=$(cd "$(dirname "$0")" && pwd)

usage() {
    cat <<'TEXT'
./launch.sh                         train the demo on two ranks and sample it
./launch.sh test [PYTEST ARGS]      run the tests
./launch.sh setup [EXTRAS]          only install, as in: setup diffusers,wandb
./launch.sh NAME --data_dir DIR     train a preset or published recipe, such as cd_imagenet64_l2
./launch.sh sample NAME --model_path FILE    sample a published checkpoint

RANKS sets the number of processes (default: one for each GPU, or 2 without any).
PYTHON names the interpreter that makes .venv (default: python3).
TEXT
}

# pip's own output goes to a log, and its end is shown only if it fails.
install() {
    local log="$root/.venv/setup.log"
    echo "installing $1 into $root/.venv"
    pip install --constraint "$root/constraints.txt" "${@:2}" >>"$log" 2>&1 && return
    tail -n 15 "$log" >&2
    echo "error: installing $1 failed. All of pip's output is in $log." >&2
    exit 1
}

setup() {
    # The default method needs the features extra.
    local target="${root}[features${1:+,$1}]" stamp
    if [ ! -x "$root/.venv/bin/pip" ]; then
        "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
            { echo "error: cm needs Python 3.11 or newer. Name one in PYTHON." >&2; exit 1; }
        "${PYTHON:-python3}" -m venv "$root/.venv"
    fi
    export PATH="$root/.venv/bin:$PATH"
    stamp="$root/.venv/.installed-$(cat "$root/setup.py" "$root/constraints.txt" | cksum | tr -d ' ')-${1:-}"
    if [ ! -e "$stamp" ]; then
        install torch "$(grep '^torch==' "$root/constraints.txt")"
        install "cm and what it needs" --editable "$target"
        touch "$stamp"
    fi
    command -v mpiexec >/dev/null || install MPI mpich
}

# Takes the place of this shell, so that a stop signal reaches mpiexec.
on_ranks() {
    local script=$1 options=() name
    shift
    RANKS=${RANKS:-$(python -c 'import torch; print(torch.cuda.device_count() or 2)')}
    # The ranks cannot see the terminal through mpiexec.
    [ ! -t 2 ] || export CM_PROGRESS=${CM_PROGRESS:-bar}
    case $(mpiexec --version 2>&1) in
    *OpenRTE* | *"Open MPI"*)
        options=(--allow-run-as-root --oversubscribe --bind-to none)
        # Open MPI takes only the variables that it is told of to other hosts.
        for name in $(compgen -e | grep -E '^(PATH$|OMP_|CM_|MASTER_|NCCL_|GLOO_)'); do
            options+=(-x "$name")
        done
        ;;
    esac
    exec mpiexec ${options[@]+"${options[@]}"} -n "$RANKS" python "$root/scripts/$script.py" "$@"
}

case ${1:-demo} in
-h | --help) usage ;;
-*) usage >&2; exit 2 ;;
setup) setup "${2:-}" ;;
test)
    setup dev
    cd "$root"
    exec pytest -n 2 --dist worksteal "${@:2}"
    ;;
demo)
    setup
    [ $# -le 1 ] || { echo "error: the demo takes no flags. Give them to scripts/image_train.py." >&2; exit 2; }
    # The demo is too small to gain from more than two GPUs.
    RANKS=${RANKS:-$(python -c 'import torch; print(min(torch.cuda.device_count(), 2) or 2)')}
    (on_ranks image_train)
    on_ranks image_sample --num_samples 100 --label 0,1,2,3,4,5,6,7,8,9
    ;;
sample)
    [ $# -ge 2 ] || { usage >&2; exit 2; }
    setup
    on_ranks image_sample --preset "${@:2}"
    ;;
*_classifier) setup; on_ranks classifier_train --preset "$@" ;;
*_upsampler) setup; on_ranks super_res_train --preset "$@" ;;
*) setup; on_ranks image_train --preset "$@" ;;
esac
