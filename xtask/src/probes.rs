//! The committed probe object, and the stamp that ties it to its source.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use object::build::elf::{Builder, SectionData};
use object::elf::SHT_STRTAB;
use sha2::{Digest, Sha256};
use xshell::{Shell, cmd};

use crate::{toolchain, workspace};

const OBJECT: &str = "agent/src/source/kernel/probes.o";
const STAMP: &str = "agent-ebpf/probes.stamp";
const SOURCES: [&str; 4] = [
    "agent-ebpf/Cargo.toml",
    "agent-ebpf/Cargo.lock",
    "agent-ebpf/src",
    "agent-common/src/kernel",
];

/// Fails if the source has changed since the object was built. Needs no toolchain.
pub fn check() -> Result<()> {
    let root = workspace::root();
    let stamp = fs::read_to_string(root.join(STAMP)).unwrap_or_default();
    let object = fs::read(root.join(OBJECT)).unwrap_or_default();
    ensure!(
        stamp == stamp_for(&object)?,
        "{OBJECT} is stale: run `cargo xtask probes` and commit the result"
    );
    Ok(())
}

pub fn rebuild(shell: &Shell) -> Result<()> {
    let object = compile(shell)?;
    shell.write_file(OBJECT, &object)?;
    shell.write_file(STAMP, stamp_for(&object)?)?;
    Ok(())
}

/// Lints the probes, and shows that their source still compiles.
pub fn lint(shell: &Shell) -> Result<()> {
    cargo(shell, "clippy", &["--", "-D", "warnings"])?;
    compile(shell).map(drop)
}

fn compile(shell: &Shell) -> Result<Vec<u8>> {
    cargo(shell, "build", &[])?;
    without_dwarf(&fs::read(
        workspace::target().join("probes/bpfel-unknown-none/release/probes"),
    )?)
}

fn cargo(shell: &Shell, action: &str, extra: &[&str]) -> Result<()> {
    let (linker, library) = (toolchain::linker(shell)?, toolchain::library_source(shell)?);
    let mut flags = vec![
        // aya-ebpf insists on one, but the probes use none of its code for registers: the object suits any.
        r#"--cfg=bpf_target_arch="x86_64""#.to_owned(),
        "-Cdebuginfo=2".to_owned(),
        "-Clink-arg=--btf".to_owned(),
        format!("-Clinker={}", linker.display()),
    ];
    // BTF names source files, and the object must not tell where it was built.
    let mut places = vec![
        (workspace::root().to_owned(), "sandtrail"),
        (library.clone(), "rust"),
    ];
    places.extend(
        registry_folders()
            .into_iter()
            .map(|folder| (folder, "crates")),
    );
    flags.extend(
        places
            .iter()
            .map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display())),
    );

    let target = workspace::target().join("probes");
    let _folder = shell.push_dir("agent-ebpf");
    cmd!(
        shell,
        "cargo {action} --release --target bpfel-unknown-none -Zbuild-std=core --target-dir {target} {extra...}"
    )
    .env("RUSTC_BOOTSTRAP", "1")
    .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
    .env("__CARGO_TESTS_ONLY_SRC_ROOT", library)
    .run()?;
    Ok(())
}

fn registry_folders() -> Vec<PathBuf> {
    let home = std::env::var_os("CARGO_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".cargo")));
    let registries = home.and_then(|home| fs::read_dir(home.join("registry/src")).ok());
    registries
        .into_iter()
        .flatten()
        .flatten()
        .map(|registry| registry.path())
        .collect()
}

/// The linker needs DWARF to make BTF from, but the kernel needs only the BTF.
fn without_dwarf(object: &[u8]) -> Result<Vec<u8>> {
    let mut elf = Builder::read(object).context("the linker's output is not ELF")?;
    for section in elf.sections.iter_mut() {
        section.delete =
            section.name.starts_with(b".debug") || section.name.starts_with(b".rel.debug");
    }
    // LLVM keeps section names among the other strings, and the writer wants a table for them alone.
    let names = elf.sections.add();
    (names.name, names.sh_type, names.data) =
        (".shstrtab".into(), SHT_STRTAB, SectionData::SectionString);
    let mut stripped = Vec::new();
    elf.write(&mut stripped)
        .context("cannot write the probe object")?;
    Ok(stripped)
}

fn stamp_for(object: &[u8]) -> Result<String> {
    let mut source = Sha256::new();
    for path in SOURCES {
        hash_tree(&mut source, Path::new(path))?;
    }
    Ok(format!(
        "source {:x}\nobject {:x}\n",
        source.finalize(),
        Sha256::digest(object)
    ))
}

fn hash_tree(hash: &mut Sha256, relative: &Path) -> Result<()> {
    let path = workspace::root().join(relative);
    if path.is_dir() {
        let mut names: Vec<_> = fs::read_dir(path)?
            .flatten()
            .map(|entry| entry.file_name())
            .collect();
        names.sort();
        return names
            .iter()
            .try_for_each(|name| hash_tree(hash, &relative.join(name)));
    }
    hash.update(relative.as_os_str().as_encoded_bytes());
    hash.update(fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?);
    Ok(())
}
