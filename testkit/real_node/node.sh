#!/bin/sh
# A node's first process, in its own namespaces. It takes the node's folder, and then each cgroup hierarchy.
set -eu
cd "$1"
shift

mount -t sysfs -o ro sysfs /sys
mount -t tmpfs cgroups /sys/fs/cgroup
for controllers in "$@"; do
    mkdir "/sys/fs/cgroup/${controllers#name=}"
    mount -t cgroup -o "$controllers" cgroup "/sys/fs/cgroup/${controllers#name=}"
done

for part in kernel vm fs; do
    mount --bind -o ro "/proc/sys/$part" "/proc/sys/$part"
done
# The kubelet exits if it can't set these. It writes nothing where it finds the values that it wants.
for tunable in kernel/panic=10 kernel/panic_on_oops=1 vm/overcommit_memory=1 \
    vm/panic_on_oom=0 kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(basename "${tunable%=*}")
    echo "${tunable#*=}" > "$file"
    mount --bind "$file" "/proc/sys/${tunable%=*}"
done
mount --bind /dev/null /dev/kmsg
mount -t tmpfs run /run
mkdir lib log
mount --bind lib /var/lib
mount --bind log /var/log
mount --make-rshared /

echo 1 > /proc/sys/net/ipv4/ip_forward
echo 1 > /proc/sys/net/bridge/bridge-nf-call-iptables

containerd --config containerd.toml > containerd.log 2>&1 &
until ctr version > /dev/null 2>&1; do sleep 0.2; done
for image in images/*.tar; do
    ctr --namespace k8s.io images import "$image"
done
./kubelet > kubelet.log 2>&1 &
./kube-proxy > kube-proxy.log 2>&1 &
wait
