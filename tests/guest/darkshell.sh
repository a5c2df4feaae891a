# DarkShell's nesting: a privileged container in the host's cgroup namespace, whose pods are under /kubepods.
# darkshell_cluster.sh stands in for k3s and for the supervisor.

mkdir -p /srv/cluster /var/log/darkshell
cp darkshell_cluster.sh /srv/cluster/start
recipe DarkShell 1 >>$CONFIG
systemctl reload sandtrail
docker run -d --name openshell-cluster-openshell --privileged --cgroupns host --network none -v /srv/cluster:/cluster \
  tools bash /cluster/start >/dev/null
wait_for has_state dune running

# The bridge on the host logs a call when it has ended.
printf '{"timestamp":"%s","sandbox":"dune","server_name":"files","tool_name":"read","request_id":"b1","duration_ms":5,"success":true}\n' \
  "$(date -u +%FT%T.%3NZ)" >>/var/log/darkshell/bridge.log
touch /srv/cluster/go
wait_for has_event dune '.type == "policy.decision"'
is "DarkShell's verdict is joined to its connect and its call" "deny ads.example /bin/busybox toolu_1" \
  "$(events dune 'select(.type == "policy.decision") | .policy.action, .net.host, .process.exe, .cause.call')"
wait_for has_event dune '.tool.call == "b1"'
is "the cluster's own pods are left out" "openshell/dune" \
  "$(sandtrail sandboxes --json | jq -r 'select(.namespace) | .namespace + "/" + .name' | paste -sd ' ')"

docker restart --time 0 openshell-cluster-openshell >/dev/null
wait_for has_event dune '.file.path == "/tmp/start-2"'
is "the sandbox is recorded after the cluster's restart" "" "$(events dune 'select(.gap) | .gap.reason')"
docker kill openshell-cluster-openshell >/dev/null
