#!/usr/bin/env bash
# Encode as a Slurm job array, and merge when all of it has ended well.
#   slurm.sh INPUT MODEL OUTPUT SHARDS [INDICES]
# INDICES runs only those again, as merge lists them: 3,17-20. A requeued job resumes its shard.
# sbatch takes the site's settings from variables such as SBATCH_PARTITION and SBATCH_TIMELIMIT.
set -euo pipefail
export INPUT=$1 MODEL=$2 OUTPUT=$3 SHARDS=$4
export PARTS=$OUTPUT.parts-$SHARDS
mkdir -p "$PARTS"

array=$(sbatch --parsable --array="${5:-0-$((SHARDS - 1))}" --requeue --cpus-per-task="${CPUS:-1}" \
    --job-name=fv-encode --output="$PARTS/%a.log" <<'JOB'
#!/bin/sh
exec fvcli encode "$INPUT" -m "$MODEL" --shard "$SLURM_ARRAY_TASK_ID/$SHARDS" --resume \
    -o "$PARTS/$SLURM_ARRAY_TASK_ID.h5"
JOB
)

sbatch --dependency="afterok:${array%%;*}" --kill-on-invalid-dep=yes \
    --job-name=fv-merge --output="$PARTS/merge.log" <<'JOB'
#!/bin/sh
exec fvcli merge "$PARTS" -o "$OUTPUT"
JOB
