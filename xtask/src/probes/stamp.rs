//! The stamp file, which records the source and the compiler that the probe object was built from.

use std::path::Path;
use std::{fmt, fs};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::workspace;

const SOURCES: [&str; 4] = [
    "agent-ebpf/Cargo.toml",
    "agent-ebpf/Cargo.lock",
    "agent-ebpf/src",
    "agent-common/src/kernel",
];

#[derive(Debug, PartialEq)]
pub struct Stamp {
    pub source_hash: String,
    pub object_hash: String,
    /// Another version of the compiler gives other bytes. The GitHub workflow reads this line.
    pub rust_version: String,
}

impl Stamp {
    pub fn parse(text: &str) -> Option<Stamp> {
        let field = |prefix: &str| {
            let value = text.lines().find_map(|line| line.strip_prefix(prefix));
            value.map(str::to_owned)
        };
        Some(Stamp {
            source_hash: field("source ")?,
            object_hash: field("object ")?,
            rust_version: field("rustc ")?,
        })
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "source {}", self.source_hash)?;
        writeln!(out, "object {}", self.object_hash)?;
        writeln!(out, "rustc {}", self.rust_version)
    }
}

pub fn hash_object(object: &[u8]) -> String {
    format!("{:x}", Sha256::digest(object))
}

/// Hashes the probes' source as it is in the checkout.
pub fn hash_source() -> Result<String> {
    let mut hash = Sha256::new();
    for path in SOURCES {
        hash_tree(&mut hash, Path::new(path))?;
    }
    Ok(format!("{:x}", hash.finalize()))
}

fn hash_tree(hash: &mut Sha256, relative: &Path) -> Result<()> {
    let path = workspace::root().join(relative);
    if path.is_dir() {
        let entries = fs::read_dir(path)?.flatten();
        let mut names: Vec<_> = entries.map(|entry| entry.file_name()).collect();
        names.sort();
        for name in names {
            hash_tree(hash, &relative.join(name))?;
        }
    } else {
        hash.update(relative.as_os_str().as_encoded_bytes());
        hash.update(fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?);
    }
    Ok(())
}
