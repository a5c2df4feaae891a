#!/usr/bin/env bash
# Makes a Debian 12 machine with systemd, logind, sudo, Docker and containerd: build.sh FOLDER
#
# It needs root, and a mount namespace of its own. At each boot, the machine unpacks its second disk into /root/job,
# runs ./job there, and writes the output and the status to two serial ports.
set -euo pipefail

folder=$1
root=$folder/root
packages=(linux-image-cloud-amd64 systemd-sysv udev dbus libpam-systemd sudo openssh-server docker.io containerd
  containernetworking-plugins apparmor ca-certificates iptables iproute2 procps python3 busybox-static curl jq)

# shellcheck disable=SC2016
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p)
[ -n "$mirror" ] || { echo "apt knows no Debian mirror; run apt-get update" >&2; exit 1; }
rm -rf --one-file-system "$root"
mkdir -p "$root"
debootstrap --variant=minbase bookworm "$root" "$mirror" >/dev/null

# No service may start while it is installed, and the initramfs needs only to mount a virtio disk.
printf '#!/bin/sh\nexit 101\n' | install -m 755 /dev/stdin "$root/usr/sbin/policy-rc.d"
mkdir -p "$root/etc/initramfs-tools/conf.d"
printf 'MODULES=list\nCOMPRESS=gzip\nRESUME=none\n' >"$root/etc/initramfs-tools/conf.d/guest"
apt-config dump Acquire::http Acquire::https >"$root/etc/apt/apt.conf.d/90host"
cp /etc/hosts "$root/etc/hosts"
mount -t proc proc "$root/proc"
chroot "$root" env -i PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive \
  apt-get install -qq -y --no-install-recommends -o Dpkg::Options::=--force-unsafe-io "${packages[@]}" >/dev/null

cat >"$root/etc/systemd/system/job.service" <<'END'
[Unit]
After=multi-user.target dev-virtio\x2dports-output.device dev-virtio\x2dports-status.device
Wants=dev-virtio\x2dports-output.device dev-virtio\x2dports-status.device
[Service]
User=root
ExecStart=/usr/local/sbin/job
[Install]
WantedBy=multi-user.target
END
install -m 755 /dev/stdin "$root/usr/local/sbin/job" <<'END'
#!/bin/bash
mkdir -p /root/job && cd /root/job && tar -xf /dev/vdb --no-same-owner --skip-old-files || poweroff -ff
# A port can be opened only once, so a pipe leads to it. What the job leaves running may hold the pipe open.
exec 3> >(exec cat >/dev/virtio-ports/output)
bash ./job </dev/null >&3 2>&3 3>&-
status=$?
exec 3>&-
timeout 2 tail -s 0.1 --pid $! -f /dev/null
echo $status >/dev/virtio-ports/status
poweroff -ff --no-sync
END

chroot "$root" env -i PATH=/usr/sbin:/usr/bin bash -e <<'END'
printf 'virtio_pci\nvirtio_blk\next4\n' >>/etc/initramfs-tools/modules
update-initramfs -u
echo guest >/etc/hostname
echo '127.0.0.1 localhost guest' >/etc/hosts
: >/etc/resolv.conf
for user in admin plain; do useradd -m -s /bin/bash -p '*' $user; done
echo 'admin ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/admin
mkdir -p /root/.ssh && ssh-keygen -q -t ed25519 -N '' -f /root/.ssh/id_ed25519
printf 'StrictHostKeyChecking no\nLogLevel error\nKexAlgorithms curve25519-sha256\n' >/root/.ssh/config
for user in admin plain; do install -D -m 644 /root/.ssh/id_ed25519.pub /home/$user/.ssh/authorized_keys; done

# The files of the tests' images: busybox, bash, and a `pause` that sleeps.
image=/usr/local/share/image
mkdir -p $image/{bin,etc,var/log} && mkdir -m 1777 $image/tmp && cp /bin/busybox /bin/bash $image/bin
cp /bin/sleep $image/pause
for name in $(busybox --list); do [ -e $image/bin/$name ] || ln -s busybox $image/bin/$name; done
cp --parents /lib64/ld-linux-x86-64.so.2 /lib/x86_64-linux-gnu/lib{c.so.6,m.so.6,dl.so.2,rt.so.1,pthread.so.0,tinfo.so.6} $image
echo 'root:x:0:0::/root:/bin/bash' >$image/etc/passwd

systemctl enable job.service
systemctl disable docker.service docker.socket containerd.service
systemctl mask apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer e2scrub_all.timer e2scrub_reap.service \
  fstrim.timer getty.target
apt-get clean
rm /usr/sbin/policy-rc.d /etc/apt/apt.conf.d/90host
END
umount "$root/proc"

install -m 644 "$root"/boot/vmlinuz-* "$folder/kernel"
install -m 644 "$root"/boot/initrd.img-* "$folder/initrd"
# The disk gets its name last, so that an interrupted build leaves nothing that looks finished.
rm -f "$folder/disk.part"
mke2fs -q -t ext4 -d "$root" "$folder/disk.part" 8G
chmod 644 "$folder/disk.part"
mv "$folder/disk.part" "$folder/disk"
rm -rf --one-file-system "$root"
