//! Rebuilds the committed probe object, and checks that it is what its source compiles to.

mod compile;
mod stamp;

use std::fs;

use anyhow::{Context, Result, bail, ensure};
use xshell::Shell;

pub use self::compile::lint;
use self::stamp::{Stamp, hash_object, hash_source};
use crate::{toolchain, workspace};

const OBJECT: &str = "agent/src/source/kernel/probes.o";
const STAMP: &str = "agent-ebpf/probes.stamp";
const FIX: &str = "run `cargo xtask probes` and commit the result";

pub fn rebuild(shell: &Shell) -> Result<()> {
    let object = compile::object(shell)?;
    let stamp = Stamp {
        source_hash: hash_source()?,
        object_hash: hash_object(&object),
        rust_version: toolchain::rust_version(shell)?,
    };
    shell.write_file(OBJECT, object)?;
    shell.write_file(STAMP, stamp.to_string())?;
    Ok(())
}

/// The quick check, which needs no toolchain: fails if the source or the object has changed since
/// the stamp was written.
pub fn check_stamp() -> Result<()> {
    let stamp = read_stamp()?;
    let object = fs::read(workspace::root().join(OBJECT)).unwrap_or_default();
    ensure!(
        stamp.source_hash == hash_source()? && stamp.object_hash == hash_object(&object),
        "{OBJECT} is stale: {FIX}"
    );
    Ok(())
}

/// The full check: compiles the probes, and fails unless that gives the committed object.
pub fn check_rebuild(shell: &Shell) -> Result<()> {
    check_stamp()?;
    compare(
        &read_stamp()?,
        &compile::object(shell)?,
        &toolchain::rust_version(shell)?,
    )?;
    println!("{OBJECT} is identical to a rebuild");
    Ok(())
}

fn read_stamp() -> Result<Stamp> {
    let text = fs::read_to_string(workspace::root().join(STAMP)).unwrap_or_default();
    Stamp::parse(&text).with_context(|| format!("{STAMP} is missing or incomplete: {FIX}"))
}

/// Fails unless `rebuilt`, which Rust `rust_version` compiled, is the object in the stamp.
fn compare(committed: &Stamp, rebuilt: &[u8], rust_version: &str) -> Result<()> {
    if hash_object(rebuilt) == committed.object_hash {
        return Ok(());
    }
    let original = &committed.rust_version;
    if original != rust_version {
        bail!(
            "{OBJECT} was built with Rust {original}, and Rust {rust_version} gives other bytes. \
             To verify it, run `cargo +{original} xtask probes --check`. \
             To move it to Rust {rust_version}, {FIX}"
        );
    }
    bail!("{OBJECT} is not what its source compiles to: {FIX}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stamp() -> Stamp {
        Stamp {
            source_hash: "5e".into(),
            object_hash: hash_object(b"object"),
            rust_version: "1.95.0".into(),
        }
    }

    #[test]
    fn an_identical_rebuild_passes() {
        compare(&stamp(), b"object", "1.95.0").unwrap();
        compare(&stamp(), b"object", "1.95.1").unwrap();
    }

    #[test]
    fn a_different_rebuild_fails_and_names_the_fix() {
        for rebuilt in ["objecT", "object\0", ""] {
            let error = compare(&stamp(), rebuilt.as_bytes(), "1.95.0").unwrap_err();
            let message = error.to_string();
            assert!(message.contains("not what its source compiles to"));
            assert!(message.contains("`cargo xtask probes`"));
        }
    }

    #[test]
    fn a_different_compiler_fails_and_names_the_right_one() {
        let error = compare(&stamp(), b"other", "1.96.0").unwrap_err();
        assert!(
            error
                .to_string()
                .contains("`cargo +1.95.0 xtask probes --check`")
        );
    }

    #[test]
    fn a_stamp_parses_only_when_complete() {
        assert_eq!(Stamp::parse(&stamp().to_string()), Some(stamp()));
        assert_eq!(Stamp::parse("source 5e\nobject 0b\n"), None);
    }
}
