#!/bin/sh
# Keeps a server on the CPUs and memory of one NUMA node, and leaves the other nodes to other work.
#
#   examples/one_node.sh 1 -m model.gguf --port 8081
node=${1:?give the number of a node, and then the flags of pyllama-server}
shift
exec numactl --cpunodebind="$node" --membind="$node" pyllama-server "$@"
