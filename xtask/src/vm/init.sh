#!/bin/busybox sh
# A guest's first process. If it fails, the kernel panics and QEMU ends with no verdict.
set -e
export PATH=/usr/bin:/bin
/bin/busybox --install -s /bin

mkdir -p /proc /sys /dev /tmp /etc /var/lib
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t tmpfs -o mode=1777 tmpfs /tmp
mkdir /dev/shm
ln -s /proc/self/fd /dev/fd
ln -s /proc/self/fd/0 /dev/stdin
touch /etc/resolv.conf /etc/nsswitch.conf
if [ -e /overlay.ko.xz ]; then unxz /overlay.ko.xz; fi
insmod /overlay.ko

status=0
E2E_SANDTRAIL=/usr/bin/sandtrail E2E_SLOW_MACHINE=1 CI=true e2e --color=never $(cat /arguments) || status=$?
echo "suite exited with $status"
# Setting the terminal's mode waits until its output has been sent.
stty sane
poweroff -f
