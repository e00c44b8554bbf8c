#!/bin/sh
# The first process of a guest. It takes orders from the console, and runs each script on a pair of virtio ports.
# When it ends, so does the machine.
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/root
mkdir -p /proc /sys /root /tmp /var/tmp /dev/pts /dev/shm
mount -t proc proc /proc 2>/dev/null
mount -t sysfs sysfs /sys 2>/dev/null
mount -t devpts devpts /dev/pts 2>/dev/null
mount -t tmpfs tmpfs /dev/shm
ln -s /proc/self/fd /dev/fd 2>/dev/null
ln -s fd/0 /dev/stdin 2>/dev/null
ln -s fd/1 /dev/stdout 2>/dev/null
ln -s fd/2 /dev/stderr 2>/dev/null
ip link set lo up 2>/dev/null || ifconfig lo up || { echo "the root image needs ip or ifconfig" && exit; }
[ -d /sys/class/virtio-ports ] || modprobe virtio_console || { echo "the kernel needs virtio_console" && exit; }
stty -echo

# The device of the port with this name, which may take a moment to appear.
port() {
    for _ in 1 2 3 4 5 6 7 8 9 10; do
        for folder in /sys/class/virtio-ports/*; do
            read -r name <"$folder/name" && [ "$name" = "$1" ] && echo "/dev/${folder##*/}" && return
        done 2>/dev/null
        sleep 1
    done
}

serve() {
    data=$(port "data$1") control=$(port "control$1")
    # A port can be open only once, and the last executor on it may still be ending.
    until command exec 3<>"$data" 4<>"$control"; do
        exec 3>&- 4>&-
        sleep 0.1
    done 2>/dev/null
    echo "$2"
    # These wait until the host has connected.
    echo "$2" >&3
    echo "$2" >&4
    read -r script <&4
    sh -c "$script" <&3 >&3 2>&4 3>&- 4>&-
    code=$?
    sync
    printf '%s %03d' "$2" $code >&4
    read -r _ <&4
}

echo turnhost-ready
while read -r order slot token; do
    case $order in
    serve)
        # One whose host went away before it had connected would wait for ever.
        if read -r old <"/dev/turnhost-$slot"; then kill "$old"; fi 2>/dev/null
        { serve "$slot" "$token" </dev/null; rm -f "/dev/turnhost-$slot"; } &
        echo $! >"/dev/turnhost-$slot"
        ;;
    halt) break ;;
    esac
done
kill -KILL -1
sync
mount -o remount,ro /
