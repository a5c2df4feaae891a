//! Compiles the probes. With the same compiler, every checkout gives the same bytes.

use anyhow::{Context, Result};
use object::build::elf::{Builder, SectionData};
use object::elf::SHT_STRTAB;
use sha2::{Digest, Sha256};
use xshell::{Shell, cmd};

use crate::{toolchain, workspace};

const TARGET: &str = "bpfel-unknown-none";
const RUSTC_WRAPPER: &str = "xtask/src/probes/rustc-wrapper.sh";

/// Returns the object as it is to be committed.
pub fn object(shell: &Shell) -> Result<Vec<u8>> {
    cargo(shell, "build", &[])?;
    let linked = workspace::target().join(format!("probes/{TARGET}/release/probes"));
    strip_dwarf(&shell.read_binary_file(linked)?)
}

pub fn lint(shell: &Shell) -> Result<()> {
    cargo(shell, "clippy", &["--", "-D", "warnings"])
}

fn cargo(shell: &Shell, action: &str, extra: &[&str]) -> Result<()> {
    let linker = toolchain::linker(shell)?;
    let library = toolchain::library_source(shell)?;
    let wrapper = workspace::root().join(RUSTC_WRAPPER);
    let wrapper_hash = Sha256::digest(shell.read_binary_file(&wrapper)?);
    let flags = [
        // aya-ebpf requires an architecture, but the probes use none of its code for registers, so
        // the object runs on any.
        r#"--cfg=bpf_target_arch="x86_64""#.to_owned(),
        // Cargo rebuilds when a flag changes, but not when the wrapper does.
        format!(r#"--cfg=wrapper="{wrapper_hash:x}""#),
        "-Cdebuginfo=2".to_owned(),
        "-Clink-arg=--btf".to_owned(),
        format!("-Clinker={}", linker.display()),
    ];

    let folder = workspace::target().join("probes");
    let _folder = shell.push_dir("agent-ebpf");
    cmd!(shell, "cargo {action} --release --locked -Zbuild-std=core")
        .args(["--target", TARGET, "--target-dir"])
        .arg(folder)
        .args(extra)
        .env("RUSTC_BOOTSTRAP", "1")
        .env("RUSTC_WRAPPER", wrapper)
        .env("CARGO_INCREMENTAL", "0")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", library)
        .run()?;
    Ok(())
}

/// The linker needs DWARF to make BTF from, but the kernel needs only the BTF.
fn strip_dwarf(object: &[u8]) -> Result<Vec<u8>> {
    let mut elf = Builder::read(object).context("the linker's output is not ELF")?;
    for section in elf.sections.iter_mut() {
        section.delete =
            section.name.starts_with(b".debug") || section.name.starts_with(b".rel.debug");
    }
    // LLVM keeps section names among the other strings, but the writer needs a separate table.
    let names = elf.sections.add();
    names.name = ".shstrtab".into();
    names.sh_type = SHT_STRTAB;
    names.data = SectionData::SectionString;
    let mut stripped = Vec::new();
    elf.write(&mut stripped)
        .context("cannot write the probe object")?;
    Ok(stripped)
}
