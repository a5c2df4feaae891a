//! zig as a C compiler and linker for other systems, whose headers and libraries it carries.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::Shell;

use crate::tools;

/// Writes scripts into `folder`, and returns the compiler and the archiver.
pub fn toolchain(shell: &Shell, folder: &Path, target: &str) -> Result<[PathBuf; 2]> {
    let python = tools::python(shell, tools::ZIG)?.join("bin/python");
    let zig = format!(
        "ZIG_GLOBAL_CACHE_DIR='{}/zig' exec '{}' -m ziglang",
        folder.display(),
        python.display()
    );
    let script = |name: &str, body: String| -> Result<PathBuf> {
        let path = folder.join(name);
        shell.write_file(&path, format!("#!/bin/sh\n{body}\n"))?;
        std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o755))?;
        Ok(path)
    };
    let without_target =
        "for word; do shift; case $word in --target=*) ;; *) set -- \"$@\" \"$word\" ;; esac; done";
    let compiler =
        format!("{without_target}\n{zig} cc -target {target} \"$@\" -g0 -fno-sanitize=undefined");
    Ok([
        script("cc", compiler)?,
        script("ar", format!("{zig} ar \"$@\""))?,
    ])
}
