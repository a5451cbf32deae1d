#!/usr/bin/env bash
# Build the image, and run the three stages, `fit` and `serve` in it as an ordinary user.
# Uses docker if an engine answers. Otherwise it needs root on Debian, for buildah and debootstrap.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
caller="$(id -u):$(id -g)"
[ "$caller" != 0:0 ] || caller=1234:1234
mkdir -m 777 "$work/data" "$work/cache"
chmod 755 "$work"
volumes=(--volume "$work/data:/data" --volume "$work/cache:/cache")

if docker info >/dev/null 2>&1; then
    docker build --tag vqa-pipeline-test .
    inside() {
        docker run --rm --user "$caller" "${volumes[@]}" --entrypoint "$1" vqa-pipeline-test "${@:2}"
    }
else
    export BUILDAH_ISOLATION=chroot STORAGE_DRIVER=vfs
    if ! command -v buildah debootstrap | grep -c . | grep -q 2; then
        apt-get update -qq
        apt-get install -y -qq --no-install-recommends buildah debootstrap >/dev/null
    fi
    buildah() { command buildah --root "$work/images" --runroot "$work/run" "$@"; }
    # With no registry to pull from, the base is made from this machine's own Debian mirror.
    mirror=$(apt-get indextargets --format '$(REPO_URI)' | grep -v security | sort -u | sed -n 1p)
    debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates \
        bookworm "$work/base" "$mirror" >/dev/null
    # Debian's Python is too old, and only brings the libraries that this machine's needs.
    python=$("python$(cat .python-version)" -c 'import sys; print(sys.base_prefix)')
    cp -a "$python/." "$work/base/usr/local/"
    chroot "$work/base" ldconfig
    # The base trusts what this machine trusts, and asks the same package index.
    cp /etc/ssl/certs/ca-certificates.crt "$work/base/etc/ssl/certs/"
    [ ! -f /etc/pip.conf ] || cp /etc/pip.conf "$work/base/etc/"
    apt-config dump | grep -i '^Acquire::https\?::' >"$work/base/etc/apt/apt.conf.d/host" || true
    base=$(buildah from scratch)
    buildah add --quiet "$base" "$work/base" / >/dev/null
    certificates=/etc/ssl/certs/ca-certificates.crt
    buildah config --env PATH=/usr/local/bin:/usr/bin:/bin --env PIP_CERT=$certificates \
        --env SSL_CERT_FILE=$certificates "$base"
    buildah commit --quiet --rm "$base" localhost/base >/dev/null
    buildah build --build-arg BASE=localhost/base --build-arg "TORCH_INDEX=${TORCH_INDEX:-}" \
        --tag vqa-pipeline-test .
    container=$(buildah from vqa-pipeline-test)
    # buildah would mount its own empty folders over ours.
    buildah config --volume /data- --volume /cache- "$container"
    hub=()
    for name in "${!HF_HUB_@}"; do hub+=(--env "$name=${!name}"); done
    inside() { buildah run --user "$caller" "${volumes[@]}" "${hub[@]}" "$container" "$@"; }
fi

inside pipeline demo "$@"
install -m 644 tests/system/fit_and_serve.py "$work/data/"
inside python fit_and_serve.py
owner=$(stat -c %u:%g "$work/data/demo/runs/default/results-val.json")
[ "$owner" = "$caller" ] || { echo "The results belong to $owner, not to $caller." >&2; exit 1; }
echo "The container's files belong to the caller, $caller."
