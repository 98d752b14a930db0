#!/bin/sh
# enter.sh ROOT REPO COMMAND...: run COMMAND with REPO read-only at /repository and all else as it is.
# It runs in a mount namespace of its own, so nothing outside sees these mounts, and they end with it.
set -eu
root=$1 repo=$2
shift 2

mount -t tmpfs tmpfs "$root"
for entry in /*; do
    if [ "$entry" = /repository ]; then
        continue
    elif [ -L "$entry" ]; then
        cp -P "$entry" "$root$entry"
    elif [ -d "$entry" ]; then
        mkdir "$root$entry"
        mount --rbind "$entry" "$root$entry"
    fi
done
mkdir "$root/repository"
mount --bind -o ro "$repo" "$root/repository"
exec unshare --root "$root" --wd "$PWD" "$@"
