# The image and the DaemonSet on a real one-node Kubernetes, with real Claude Code in a pod.
source common.sh
PATIENCE=600

export PATH=$PWD/kubernetes:$PATH KUBECONFIG=$PWD/kubeconfig
NODE_ADDRESS=10.88.0.1
mkdir -p dist/bin
dpkg-deb --fsys-tarfile sandtrail.deb | tar -xO ./usr/bin/sandtrail | install /dev/stdin dist/bin/sandtrail
install dist/bin/sandtrail /usr/local/bin
prepare_claude_code

build_images() {
  systemctl start docker
  import_image
  docker build --quiet -t registry.example/sandtrail:0.1.0 -f Containerfile dist
  mv /usr/local/share/image/bin/claude .
  tar -C /usr/local/share/image -c . | docker import --change 'ENTRYPOINT ["/pause", "infinity"]' - pause
  printf 'FROM tools\nENV %s\n' "${CLAUDE_CODE_SETTINGS[*]} ANTHROPIC_BASE_URL=http://$NODE_ADDRESS:8901" | docker build --quiet -t my-agent -
  docker save registry.example/sandtrail:0.1.0 pause my-agent >images.tar
  systemctl stop docker docker.socket
}

start_cluster() {
  ip link add cni0 type bridge && ip address add $NODE_ADDRESS/16 dev cni0 && ip link set cni0 up
  install -D /dev/stdin /etc/cni/net.d/bridge.conf <<<'{"cniVersion": "0.4.0", "name": "pods", "type": "bridge", "bridge": "cni0",
    "isGateway": true, "ipam": {"type": "host-local", "subnet": "10.88.0.0/16"}}'
  containerd config default | sed -e 's/SystemdCgroup = false/SystemdCgroup = true/' -e 's|bin_dir = .*|bin_dir = "/usr/lib/cni"|' \
    -e 's|sandbox_image = .*|sandbox_image = "docker.io/library/pause:latest"|' >/etc/containerd/config.toml
  systemctl restart containerd
  ctr -n k8s.io images import images.tar

  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=guest -keyout key.pem -out certificate.pem
  echo 'made-up,admin,1,system:masters' >tokens
  kubectl config set-cluster guest --server https://127.0.0.1:6443 --insecure-skip-tls-verify
  kubectl config set-credentials admin --token made-up
  kubectl config set-context guest --cluster guest --user admin && kubectl config use-context guest
  etcd --unsafe-no-fsync --heartbeat-interval 500 --election-timeout 5000 &>etcd.log &
  kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address $NODE_ADDRESS --token-auth-file tokens \
    --tls-cert-file certificate.pem --tls-private-key-file key.pem --service-account-issuer guest --service-account-key-file certificate.pem \
    --service-account-signing-key-file key.pem --disable-admission-plugins ServiceAccount &>api.log &
  wait_for kubectl get --raw /readyz
  kube-controller-manager --kubeconfig "$KUBECONFIG" --controllers daemonset,nodelifecycle --leader-elect=false &>manager.log &
  kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false &>scheduler.log &
  cat >kubelet.yaml <<'END'
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: systemd
makeIPTablesUtilChains: false
runtimeRequestTimeout: 10m
authentication: {webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
END
  kubelet --kubeconfig "$KUBECONFIG" --config kubelet.yaml --hostname-override node-1 --node-ip $NODE_ADDRESS \
    --register-with-taints agents=only:NoSchedule &>kubelet.log &
}

{ build_images && start_cluster; } >set-up.log 2>&1 || { tail -n 30 set-up.log api.log; exit 1; }
busybox nc -ll -p 8901 -e busybox nc 127.0.0.1 8900 &

mkdir deploy && cp daemonset.yaml deploy
recipe "An agent in a pod" 2 >config.toml
bash -ec "$(recipe "An agent in a pod" 3)"
bash -ec "$(recipe "An agent in a pod" 1)"
wait_for sandtrail status
echo "ok      the DaemonSet runs on a tainted node"
kubectl taint node node-1 agents-

# pod NAMESPACE NAME LABELS COMMAND
pod() {
  kubectl apply -f - <<END
apiVersion: v1
kind: Pod
metadata: {namespace: $1, name: $2, labels: {$3}}
spec:
  restartPolicy: Never
  volumes: [{name: work, hostPath: {path: /srv/$1-$2, type: DirectoryOrCreate}}]
  containers:
    - {name: main, image: my-agent, imagePullPolicy: Never, workingDir: /work, command: [$4],
       volumeMounts: [{name: work, mountPath: /work}]}
END
}
for namespace in team-a team-b other; do kubectl create namespace $namespace; done
pod other agent 'role: agent' 'touch, file'
pod team-a unlabelled '' 'touch, file'
pod team-b agent 'role: agent' 'touch, file'
pod team-a agent 'role: agent' 'claude, -p, go, --allowedTools, "Bash,Write"'
wait_for test -e /srv/team-a-agent/one.txt
wait_for test -e /srv/team-a-agent/two.txt
wait_for has_event team-a/agent '.type == "sandbox.stop"'

is "pods are selected by namespace and label, and told apart" "team-a/agent team-b/agent" \
  "$(sandtrail sandboxes --json | jq -r '.namespace + "/" + .name' | sort | paste -sd ' ')"
is "a pod has its node, image, container and labels" "node-1 docker.io/library/my-agent:latest main agent" \
  "$(events team-b/agent 'select(.type == "sandbox.start") | .host, .sandbox.image, .sandbox.labels["k8s.container.name"], .sandbox.labels.role')"
is "Claude Code's changes in a pod are its two files, with their calls" "$CLAUDE_CODES_CHANGES" "$(changes team-a/agent)"
is "nothing was lost" "" "$(events team-a/agent 'select(.gap) | .gap.reason')"
has "why takes the node's path" "/work/file" "$(sandtrail why /srv/team-b-agent/file 2>&1)"
has "a user of the node can record a run" "1 file changed" "$(ssh admin@localhost 'sandtrail run -- touch made' 2>&1)"
