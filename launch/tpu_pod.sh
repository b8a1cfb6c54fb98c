#!/usr/bin/env bash
# One run on every host of a TPU pod slice. Each host needs `pip install ".[tpu]"`, and the same
# mounted folder for --data and --out.
# A command over SSH activates no environment, so set MOREC_PYTHON to the absolute path of the
# hosts' interpreter unless their python3 has the package.
#   MOREC_PYTHON=/opt/morec/bin/python launch/tpu_pod.sh NAME ZONE --data=/mnt/data --out=/mnt/run
set -euo pipefail
name=${1:?the TPU name} zone=${2:?its zone}
shift 2
gcloud compute tpus tpu-vm ssh "$name" --zone="$zone" --worker=all \
    --command="$(printf '%q ' "${MOREC_PYTHON:-python3}" -m morec_jax train --distributed "$@")"
