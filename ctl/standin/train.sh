# The job of `rangeshim demo` where there is neither a GPU nor Python. It makes the calls of train.py from a C program.
#
#     sh train.sh [STEPS]
#
# The program and its CPU stand-ins for CUDA and NCCL are in the folder that `. ./stand-ins.sh` names.

# The planted fault is `1/sleep:100`: rank 1 sleeps for 100 ms before each step.
step='1/sleep:100 push:layers.0 allgather:4096 busy:15 pop push:layers.1 allgather:4096 busy:15 pop'
step="$step reducescatter:4096 ( broadcast:4096:0 broadcast:4096:1 ) allreduce:8192 sync"

left=${1:-1000}
script=
while [ "$left" -gt 0 ]; do
    script="$script $step"
    left=$((left - 1))
done
# The script is not quoted, because each of its words is one argument.
exec "$RANGESHIM_STAND_INS/standin-job" $script
