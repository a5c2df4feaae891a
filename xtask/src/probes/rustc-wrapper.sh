#!/bin/sh
# Cargo runs rustc through this script when it builds the probes, so that the object does not depend
# on where the checkout, the target folder, CARGO_HOME or Rust's source are.

# Cargo is only asking about the compiler.
[ -n "$CARGO_CRATE_NAME" ] || exec "$@"

package=$CARGO_PKG_NAME-$CARGO_PKG_VERSION

# Cargo's `-C metadata=HASH` covers the absolute path of any package outside the probes' workspace,
# and ends up in symbol names.
for argument; do
    shift
    case $argument in
        metadata=*) set -- "$@" "metadata=$package" ;;
        *) set -- "$@" "$argument" ;;
    esac
done

# BTF names source files.
exec "$@" "--remap-path-prefix=$CARGO_MANIFEST_DIR=$package"
