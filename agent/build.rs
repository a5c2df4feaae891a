//! Validates and lists the built-in agent profiles, and decides whether there are probes.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

#[expect(dead_code, reason = "only validation is needed here")]
#[path = "src/agents/patterns.rs"]
mod patterns;
#[path = "src/agents/profile.rs"]
mod profile;

const PROFILES: &str = "src/agents";
/// Each log format has a file here that is named after it.
const FORMATS: &str = "src/source/logs/formats";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-changed={PROFILES}");
    list_profiles()?;

    // The feature `ebpf` is on by default, and means something only on Linux.
    println!("cargo::rustc-check-cfg=cfg(probes)");
    if env::var_os("CARGO_FEATURE_EBPF").is_some() && env::var("CARGO_CFG_TARGET_OS")? == "linux" {
        println!("cargo::rustc-cfg=probes");
    }
    Ok(())
}

fn list_profiles() -> Result<(), Box<dyn Error>> {
    let formats: Vec<String> = files_in(FORMATS)?
        .iter()
        .map(|path| stem(path).replace('_', "-"))
        .collect();
    let formats: Vec<&str> = formats
        .iter()
        .map(String::as_str)
        .filter(|name| *name != "mod")
        .collect();
    let mut texts = Vec::new();
    for path in files_in(PROFILES)? {
        if path.extension().is_none_or(|extension| extension != "toml") {
            continue;
        }
        let text = fs::read_to_string(&path)?;
        if let Err(reason) = validate(&text, &stem(&path), &formats) {
            println!("cargo::error={}: {reason}", path.display());
        }
        texts.push(text);
    }
    let list = Path::new(&env::var("OUT_DIR")?).join("profiles.rs");
    Ok(fs::write(list, format!("&{texts:?}"))?)
}

fn validate(text: &str, file_stem: &str, formats: &[&str]) -> Result<(), String> {
    let profile = profile::Profile::parse(text)?;
    if profile.name != file_stem {
        return Err(format!("name: give the file's own name, \"{file_stem}\""));
    }
    profile.validate(formats)
}

fn files_in(folder: &str) -> std::io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder)? {
        paths.push(entry?.path());
    }
    paths.sort();
    Ok(paths)
}

fn stem(path: &Path) -> String {
    path.file_stem()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}
