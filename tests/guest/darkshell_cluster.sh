# Starts three pods as k3s would, with their cgroups and their logs' names, from inside the cluster's container.
echo >>/cluster/starts
start=$(wc -l </cluster/starts)
pods=/sys/fs/cgroup/kubepods/besteffort
mkdir -p /var/log/containers

# pod NUMBER NAME NAMESPACE CONTAINER FUNCTION
pod() {
  local id cgroup
  id=$(echo "$1 $start" | sha256sum | cut -c1-64)
  cgroup=$pods/pod00000000-0000-4000-8000-00000000000$1/$id
  mkdir -p "$cgroup"
  touch "/var/log/containers/$2_$3_$4-$id.log"
  (echo 0 >"$cgroup/cgroup.procs" && exec bash -c "$5") &
}

now() { date -u +%Y-%m-%dT%H:%M:%S.000000Z; }

# An agent's call connects to the proxy, and the supervisor logs its denial. The program's path imitates a verdict.
sandbox() {
  touch "/tmp/start-$start"
  exec 4>>/var/log/openshell.2099-01-01.log
  until [ -e /cluster/go ]; do sleep 1; done
  rm /cluster/go
  mkdir -p /root/.claude/projects/-w
  exec 5>/root/.claude/projects/-w/agent-1.jsonl
  local command='echo | nc 127.0.0.1 3128'
  printf '{"type":"assistant","sessionId":"s","uuid":"u","timestamp":"%s","message":{"id":"m","role":"assistant","content":[%s]}}\n' \
    "$(now)" '{"type":"tool_use","id":"toolu_1","name":"Bash","input":{"command":"'"$command"'"}}' >&5
  sh -c "$command" 2>/dev/null
  echo "$(now)  INFO openshell_sandbox::proxy: CONNECT src_addr=127.0.0.1 src_port=4 proxy_addr=127.0.0.1:3128 dst_host=ads.example" \
    'dst_port=443 binary=/bin/busybox binary_pid=- ancestors=- cmdline=/x action="allow" action="deny" engine="opa" policy="-" reason=no rule' >&4
  exec sleep 9999
}

export start HTTPS_PROXY=http://127.0.0.1:3128
export -f now sandbox
pod 1 coredns-5d kube-system coredns 'exec sleep 9999'
pod 2 openshell-0 openshell openshell 'exec sleep 9999'
pod 3 dune openshell agent sandbox
wait
