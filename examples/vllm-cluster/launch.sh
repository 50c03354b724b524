#!/usr/bin/env bash
# NOT RUN: this project has no cluster. It follows vLLM 0.35's options, and is a starting point.
#
# Serves one model on several machines with Ray. Each needs vLLM, Ray and the export at the same path:
#
#   qconv quantize && qconv export --format compressed-tensors -o /models/qwen
#
#   ./launch.sh head /models/qwen               on the first machine
#   ./launch.sh worker /models/qwen HEAD_HOST   on each other one
#
# Ray and vLLM's own traffic have no authentication, so keep the machines on a private network.
set -euo pipefail
role=${1:?head or worker} model=${2:?the folder of the export}
(cd "$model" && sha256sum --quiet -c SHA256SUMS)

if [[ $role == worker ]]; then
    exec ray start --block --address "${3:?the host of the head}:6379"
fi
ray start --head --port 6379
# Layers are divided among the machines, and each layer among one machine's GPUs.
exec vllm serve "$model" \
    --distributed-executor-backend ray \
    --pipeline-parallel-size "${MACHINES:-2}" \
    --tensor-parallel-size "${GPUS_PER_MACHINE:-2}" \
    --reasoning-parser qwen3 \
    --speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'
