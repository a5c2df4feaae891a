# Records the pods on each node: all of them, unless the ConfigMap `sandtrail` holds a config.toml that selects some.
# Build the image from the Containerfile beside this, and push it to your registry.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sandtrail
  namespace: kube-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: sandtrail}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sandtrail}
    spec:
      # The daemon needs the host's pids to identify the processes of other pods.
      hostPID: true
      automountServiceAccountToken: false
      # Agents may run on tainted nodes too.
      tolerations: [{operator: Exists}]
      containers:
        - name: sandtrail
          image: registry.example/sandtrail:0.1.0
          args: [daemon, --require-kernel, --kubernetes-logs, --cri-socket=/run/cri/containerd.sock]
          env:
            - {name: SANDTRAIL_HOST, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              # BPF, PERFMON and NET_ADMIN load the probes.
              # SYS_PTRACE and DAC_OVERRIDE read pods' processes and agents' logs.
              add: [BPF, PERFMON, NET_ADMIN, SYS_PTRACE, DAC_OVERRIDE]
            # Some runtimes' default seccomp profiles allow bpf() only with CAP_SYS_ADMIN.
            # The default AppArmor profile hides other pods' processes.
            seccompProfile: {type: Unconfined}
            appArmorProfile: {type: Unconfined}
          readinessProbe:
            exec: {command: [/usr/bin/sandtrail, status]}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 512Mi}
          volumeMounts:
            - {name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true}
            - {name: logs, mountPath: /var/log/containers, readOnly: true}
            - {name: certificates, mountPath: /etc/ssl/certs, readOnly: true}
            - {name: runtime, mountPath: /run/cri, readOnly: true}
            - {name: config, mountPath: /etc/sandtrail, readOnly: true}
            - {name: trails, mountPath: /var/lib/sandtrail}
            - {name: sockets, mountPath: /run/sandtrail}
      volumes:
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: logs, hostPath: {path: /var/log/containers, type: Directory}}
        - {name: certificates, hostPath: {path: /etc/ssl/certs, type: DirectoryOrCreate}}
        # For k3s this is /run/k3s/containerd. For CRI-O it is /run/crio, and the socket is crio.sock.
        - {name: runtime, hostPath: {path: /run/containerd, type: DirectoryOrCreate}}
        - {name: config, configMap: {name: sandtrail, optional: true}}
        - {name: trails, hostPath: {path: /var/lib/sandtrail, type: DirectoryOrCreate}}
        - {name: sockets, hostPath: {path: /run/sandtrail, type: DirectoryOrCreate}}
