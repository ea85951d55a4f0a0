#!/bin/sh
# Installs what a kubelet needs into the folder $1. Debian's packages are only unpacked, so no service starts.
set -eu
prefix=$1

installer=$(command -v micromamba || command -v mamba || command -v conda)
rm -rf "$prefix"
"$installer" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge coredns

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
mkdir -p lists/partial
apt() { apt-get -qq -o Dir::State::Lists="$scratch/lists" -o Dir::Cache="$scratch" -o APT::Sandbox::User="$(id -un)" "$@"; }
apt update
apt download containerd runc containernetworking-plugins busybox-static libseccomp2 \
    iptables libxtables12 libnftnl11 libmnl0 libnetfilter-conntrack3 libnfnetlink0
for package in ./*.deb; do
    dpkg-deb --extract "$package" "$prefix/debian"
done

debian=$prefix/debian
ln -s "$debian"/usr/bin/containerd* "$debian/usr/bin/ctr" "$debian/usr/sbin/runc" "$prefix/bin/"
ln -s "$(find "$debian" -type f -path '*/bin/busybox')" "$prefix/bin/busybox"
libraries=$(dirname "$(find "$debian" -name 'libxtables.so.12')")
for name in iptables iptables-save iptables-restore ip6tables ip6tables-save ip6tables-restore; do
    cat > "$prefix/bin/$name" <<WRAPPER
#!/bin/sh
LD_LIBRARY_PATH=$libraries XTABLES_LIBDIR=$libraries/xtables exec $debian/usr/sbin/xtables-nft-multi $name "\$@"
WRAPPER
    chmod +x "$prefix/bin/$name"
done
