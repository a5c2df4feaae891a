//! Debian 12's packages, unpacked into the cache. Nothing is installed, and the system's apt state
//! is left alone.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use xshell::{Shell, cmd};

use super::kernel::Architecture;
use crate::workspace;

const SUITES: [&str; 3] = ["bookworm", "bookworm-updates", "bookworm-security"];
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

pub enum PackageSelection<'a> {
    Only(&'a [&'a str]),
    WithDependencies(&'a [&'a str]),
    /// The one package that a metapackage stands for.
    Metapackage(&'a str),
}

pub struct Archive<'a> {
    shell: &'a Shell,
    /// A private apt configuration and its package lists, made when something is first missing from
    /// the cache.
    apt: Option<TempDir>,
    /// A later release to take packages from instead.
    suite: Option<&'a str>,
}

impl<'a> Archive<'a> {
    pub fn new(shell: &'a Shell) -> Archive<'a> {
        Archive {
            shell,
            apt: None,
            suite: None,
        }
    }

    /// The files of a package of Debian 13 that runs on Debian 12 too.
    pub fn unpack_from_trixie(shell: &'a Shell, name: &str) -> Result<PathBuf> {
        let architecture = if cfg!(target_arch = "aarch64") {
            Architecture::Arm64
        } else {
            Architecture::Amd64
        };
        Archive {
            shell,
            apt: None,
            suite: Some("trixie"),
        }
        .unpack(architecture, PackageSelection::Only(&[name]))
    }

    /// Returns a folder that holds the packages' files.
    pub fn unpack(
        &mut self,
        architecture: Architecture,
        wanted: PackageSelection,
    ) -> Result<PathBuf> {
        let shell = self.shell;
        let architecture = architecture.debian_name();
        let names = match &wanted {
            PackageSelection::Only(names) | PackageSelection::WithDependencies(names) => names,
            PackageSelection::Metapackage(name) => std::slice::from_ref(name),
        };
        let parent =
            shell.create_dir(workspace::cache()?.join(format!("debian-{architecture}")))?;
        let unpacked = parent.join(names.join("+"));
        if unpacked.exists() {
            return Ok(unpacked);
        }

        eprintln!("fetching {} for {architecture}", names.join(" "));
        let config = self.config()?;
        let scratch = tempfile::tempdir_in(parent)?;
        let downloads = shell.create_dir(scratch.path().join("downloads"))?;
        let files = scratch.path().join("files");
        let _folder = shell.push_dir(&downloads);
        let apt_get = || cmd!(shell, "apt-get -qq -c {config}").quiet();
        let packages: Vec<_> = names
            .iter()
            .map(|name| format!("{name}:{architecture}"))
            .collect();
        match wanted {
            PackageSelection::Only(_) => apt_get().arg("download").args(packages).run()?,
            PackageSelection::WithDependencies(_) => apt_get()
                .arg(format!("-oDir::Cache::archives={}", downloads.display()))
                .args(["install", "--download-only", "--no-install-recommends"])
                .args(packages)
                .run()?,
            PackageSelection::Metapackage(name) => {
                let relations = cmd!(shell, "apt-cache -c {config} depends {packages...}")
                    .env("LC_ALL", "C")
                    .read()?;
                let package = relations
                    .lines()
                    .find_map(|line| line.trim().strip_prefix("Depends: "));
                apt_get()
                    .arg("download")
                    .arg(package.with_context(|| format!("{name} depends on nothing"))?)
                    .run()?;
            }
        }
        for package in shell
            .read_dir(&downloads)?
            .iter()
            .filter(|path| path.extension() == Some("deb".as_ref()))
        {
            cmd!(shell, "dpkg-deb --extract {package} {files}")
                .quiet()
                .run()?;
        }
        // Last, so that an interrupted run leaves nothing that looks finished.
        fs::rename(files, &unpacked)?;
        Ok(unpacked)
    }

    fn config(&mut self) -> Result<PathBuf> {
        let apt = match self.apt.take() {
            Some(apt) => apt,
            None => private_apt(self.shell, self.suite)?,
        };
        Ok(config_in(self.apt.insert(apt).path()))
    }
}

fn config_in(folder: &Path) -> PathBuf {
    folder.join("apt.conf")
}

fn private_apt(shell: &Shell, suite: Option<&str>) -> Result<TempDir> {
    let apt = tempfile::tempdir()?;
    let folder = apt.path().display();
    let config = config_in(apt.path());
    shell.write_file(apt.path().join("sources.list"), sources(shell, suite)?)?;
    shell.write_file(apt.path().join("status"), "")?;
    shell.create_dir(apt.path().join("lists/partial"))?;
    // The hooks are cleared because they act on the system's own folders.
    let settings = format!(
        r#"#clear APT::Update;
        #clear DPkg;
        Dir::Etc::sourcelist "{folder}/sources.list";
        Dir::Etc::sourceparts "-";
        Dir::State "{folder}";
        Dir::State::lists "{folder}/lists";
        Dir::State::status "{folder}/status";
        Dir::Cache "{folder}";
        Debug::NoLocking "true";
        APT::Architectures {{ "amd64"; "arm64"; }};
        APT::Sandbox::User "root";
        Acquire::Retries "3";
        "#
    );
    shell.write_file(&config, settings)?;
    // Errors are ignored: third-party sources reuse Debian's suite names and fail the key check. If
    // a list that matters is missing, the download fails later.
    cmd!(shell, "apt-get -qq -c {config} update")
        .quiet()
        .ignore_status()
        .run()?;
    Ok(apt)
}

/// The system's own sources of Debian 12.
fn sources(shell: &Shell, instead: Option<&str>) -> Result<String> {
    const NEED: &str = "the heavy tests need a host that runs Debian 12, such as a container of it";
    let format = "$(REPO_URI) $(RELEASE)";
    let all = cmd!(
        shell,
        "apt-get indextargets --no-release-info --format {format} 'Component: main'"
    )
    .read()
    .context(NEED)?;
    let lines: BTreeSet<_> = all
        .lines()
        .filter(|source| {
            source
                .split_once(' ')
                .is_some_and(|(_, suite)| SUITES.contains(&suite))
        })
        .filter_map(|source| match instead {
            Some(suite) => Some(format!("{} {suite}", source.strip_suffix(" bookworm")?)),
            None => Some(source.to_owned()),
        })
        .map(|source| format!("deb [signed-by={KEYRING} target=Packages] {source} main\n"))
        .collect();
    ensure!(!lines.is_empty(), NEED);
    Ok(lines.into_iter().collect())
}
