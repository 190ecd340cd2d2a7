#!/usr/bin/env bash
# Reproduces the tables of Kim et al. It prepares the data, calibrates one GPU, shows the
# estimated cost, and submits the study to SLURM.
#
#   launch/reproduce_paper.sh dry_run=true                  the plan and its cost; writes nothing
#   launch/reproduce_paper.sh --calibrate                   only check a GPU and estimate the cost
#   launch/reproduce_paper.sh cluster.partition=gpu         all 1,344 models
#   launch/reproduce_paper.sh 'grid.extra_data=[none]'      without the 500,000 extra images
#   launch/reproduce_paper.sh cluster=mysite                with launch/cluster/mysite.yaml
#   launch/reproduce_paper.sh study=tian_cifar10            the study of Tian and Mao
#   launch/reproduce_paper.sh study=demo cluster=local      a small test on this machine
#
# Overrides are passed to every step. If you run the script again, it does only what is missing.
# It uses $PYTHON, or the active virtual environment, or the checkout's .venv, or python3.
set -euo pipefail

script=$(realpath "${BASH_SOURCE[0]}")
launch=$(dirname "$script")
root=$(dirname "$launch")

study=study=kim2023 cluster=cluster=slurm sites=--config-dir=$launch steps=all
overrides=() minutes=
for argument in "$@"; do
  case $argument in
    -h | --help) sed -n '2,/^set /s/^# \{0,1\}//p' "$script"; exit ;;
    --calibrate) steps=calibrate; continue ;;
    minutes=*) minutes=$argument; continue ;; # only calibrate accepts this setting
    study=*) study=$argument; continue ;;
    cluster=*) cluster=$argument; continue ;;
    --config-dir | --config-dir=* | -cd) sites= ;; # Hydra accepts only one --config-dir
    dry_run=[Tt]rue | cancel=[Tt]rue) steps=study ;;
  esac
  overrides+=("$argument")
done
set -- ${sites:+"$sites"} "$study" "$cluster" ${overrides[@]+"${overrides[@]}"}

if [[ -z ${PYTHON:-} ]]; then
  PYTHON=python3
  if [[ -z ${VIRTUAL_ENV:-} && -x $root/.venv/bin/python ]]; then PYTHON=$root/.venv/bin/python; fi
fi
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
if ! "$PYTHON" -c "import hydra, submitit" 2>/dev/null; then
  echo "error: $PYTHON does not have robustgap's dependencies. Run 'pip install -e $root', or set PYTHON." >&2
  exit 2
fi

if [[ $steps == all ]]; then
  "$PYTHON" -m robustgap.prepare "$@"
fi
if [[ $steps != study ]]; then
  estimate=$("$PYTHON" -m robustgap.study "$@" dry_run=true json=true)
  if [[ $steps == calibrate || $estimate == *'"calibrated": false'* ]]; then
    "$PYTHON" -m robustgap.calibrate "$@" ${minutes:+"$minutes"}
    # Leave out the sbatch scripts, which follow the first empty line.
    "$PYTHON" -m robustgap.study "$@" dry_run=true | sed '/^$/,$d; /^This was a dry run/d'
  fi
  if [[ $steps == calibrate ]]; then exit; fi
fi
exec "$PYTHON" -m robustgap.study "$@"
