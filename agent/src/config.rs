//! Reading and checking the config file and baseline files.

mod keys;
mod units;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use globset::{Glob, GlobSet};
use serde::{Deserialize, de};

use self::keys::{drop_misspelt_entries, unknown_key_warnings};
pub use self::units::parse_ring_size;
use self::units::{age, ring_size, size};
use crate::agents::{self, Profile, Profiles};
use crate::changes::snapshot::SnapshotLimits;
use crate::findings::baseline::{Baseline, BaselineMatcher};
use crate::findings::{FindingsPolicy, FindingsSettings};
use crate::source::logs::{LogFormat, LogSpec};
use crate::trail::FileBodies;

const DEFAULT_PATH: &str = "/etc/sandtrail/config.toml";
const VERSION: i64 = 1;
const FILE_MAX: u64 = 1 << 20;
const PROFILE_MAX: u64 = 32 << 10;
pub const BASELINE_MAX: u64 = 128 << 10;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Config {
    pub data_dir: Option<PathBuf>,
    pub agents: AgentsConfig,
    pub daemon: DaemonConfig,
    pub findings: FindingsSettings,
    pub privacy: PrivacyConfig,
    pub retention: RetentionConfig,
    pub snapshot: SnapshotConfig,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct AgentsConfig {
    /// Whether the built-in profiles apply.
    pub built_in: bool,
    #[serde(rename = "profiles")]
    files: Vec<PathBuf>,
    /// What those files hold.
    #[serde(skip)]
    pub profiles: Vec<Profile>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct DaemonConfig {
    pub cgroups: Vec<String>,
    pub runtime_sockets: Vec<PathBuf>,
    pub labels: Vec<String>,
    pub kubernetes_logs: Option<PathBuf>,
    pub cri_socket: Option<PathBuf>,
    pub namespaces: Vec<String>,
    pub pod_labels: Vec<String>,
    pub logs: Vec<LogSpec>,
    pub exports: Vec<crate::export::ExportTarget>,
    pub baseline: Option<PathBuf>,
    pub prompts: bool,
    pub probes: ProbeMode,
    pub require_kernel: bool,
    /// The group whose members may read every trail.
    pub readers: Option<String>,
    #[serde(deserialize_with = "ring_size")]
    pub ring_size: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum ProbeMode {
    /// Use the kernel probes if they can be loaded
    #[default]
    Auto,
    /// Do not use the probes, and record only logs and tool calls
    Off,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default)]
pub struct PrivacyConfig {
    pub file_bodies: FileBodies,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default)]
pub struct RetentionConfig {
    #[serde(deserialize_with = "age")]
    pub max_age: Duration,
    #[serde(deserialize_with = "size")]
    pub max_sandbox_size: u64,
    #[serde(deserialize_with = "size")]
    pub max_total_size: u64,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct SnapshotConfig {
    #[serde(deserialize_with = "age")]
    max_age: Duration,
    #[serde(deserialize_with = "size")]
    max_file_size: u64,
    #[serde(deserialize_with = "size")]
    max_run_size: u64,
    #[serde(deserialize_with = "size")]
    max_total_size: u64,
    /// Globs for folders, relative to the snapshot's own.
    skip: Vec<String>,
}

impl SnapshotConfig {
    pub fn limits(&self) -> SnapshotLimits {
        SnapshotLimits {
            file_size: self.max_file_size,
            run_size: self.max_run_size,
            total_size: self.max_total_size,
            age: self.max_age,
        }
    }

    pub fn skipped(&self) -> Result<GlobSet> {
        let glob = |text: &String| Glob::new(text.trim_start_matches("./").trim_end_matches('/'));
        let globs = self.skip.iter().map(glob).collect::<Result<Vec<_>, _>>();
        globs
            .and_then(GlobSet::new)
            .context("snapshot.skip must be a list of globs")
    }
}

impl Default for SnapshotConfig {
    fn default() -> SnapshotConfig {
        SnapshotConfig {
            max_age: Duration::from_hours(14 * 24),
            max_file_size: 100 << 20,
            max_run_size: 4 << 30,
            max_total_size: 10 << 30,
            skip: Vec::new(),
        }
    }
}

impl Default for AgentsConfig {
    fn default() -> AgentsConfig {
        AgentsConfig {
            built_in: true,
            files: Vec::new(),
            profiles: Vec::new(),
        }
    }
}

impl Default for DaemonConfig {
    fn default() -> DaemonConfig {
        DaemonConfig {
            cgroups: Vec::new(),
            runtime_sockets: Vec::new(),
            labels: Vec::new(),
            kubernetes_logs: None,
            cri_socket: None,
            namespaces: Vec::new(),
            pod_labels: Vec::new(),
            logs: Vec::new(),
            exports: Vec::new(),
            baseline: None,
            prompts: false,
            probes: ProbeMode::default(),
            require_kernel: false,
            readers: None,
            ring_size: 16 << 20,
        }
    }
}

impl Default for RetentionConfig {
    fn default() -> RetentionConfig {
        RetentionConfig {
            max_age: Duration::from_hours(30 * 24),
            max_sandbox_size: 1 << 30,
            max_total_size: 10 << 30,
        }
    }
}

impl Config {
    /// The file that was named, or else the default one if it is there.
    pub fn path(named: Option<&Path>) -> Option<&Path> {
        named.or(Some(Path::new(DEFAULT_PATH)).filter(|path| path.exists()))
    }

    pub fn load(named: Option<&Path>) -> Result<Config> {
        let Some(path) = Config::path(named) else {
            return Ok(Config::default());
        };
        Config::read(path, path)
            .with_context(|| format!("cannot use the config {}", path.display()))
    }

    /// Reads `file` as if it were at `path`, from which its relative paths start.
    pub fn read(file: &Path, path: &Path) -> Result<Config> {
        let (mut config, warnings) = Config::parse(&read_text(file, FILE_MAX)?)?;
        config.agents.load_profiles(path.parent().unwrap_or(path))?;
        for warning in &warnings {
            log::warn!("{}: {warning}", path.display());
        }
        Ok(config)
    }

    fn parse(text: &str) -> Result<(Config, Vec<String>)> {
        let table = parse_versioned(text, VERSION)?;
        let mut warnings = unknown_key_warnings(&table);
        let mut config: Config = parse_toml(text)?;
        warnings.extend(drop_misspelt_entries(&table, &mut config.findings));
        let unknown = config.findings.unknown_rules().into_iter();
        warnings
            .extend(unknown.map(|(name, nearest)| {
                format!("there is no rule {name}; did you mean {nearest}?")
            }));
        FindingsPolicy::new(&config.findings, None)?;
        config.snapshot.skipped()?;
        ensure!(
            config
                .data_dir
                .as_ref()
                .is_none_or(|path| path.is_absolute()),
            "data_dir must be an absolute path"
        );
        Ok((config, warnings))
    }
}

impl AgentsConfig {
    /// A relative path starts from `folder`, where the config is.
    fn load_profiles(&mut self, folder: &Path) -> Result<()> {
        let formats = LogFormat::all_names();
        for file in &self.files {
            let path = folder.join(file);
            let load = || -> Result<Profile> {
                let profile =
                    Profile::parse(&read_text(&path, PROFILE_MAX)?).map_err(anyhow::Error::msg)?;
                agents::validate_user_profile(&profile, &formats)?;
                Ok(profile)
            };
            let context = || format!("cannot use the agent profile {}", path.display());
            self.profiles.push(load().with_context(context)?);
        }
        Profiles::built_in().extended(&self.profiles, &formats)?;
        Ok(())
    }
}

pub fn load_baseline(path: &Path) -> Result<Baseline> {
    let read = || -> Result<Baseline> {
        let text = read_text(path, BASELINE_MAX)?;
        parse_versioned(&text, Baseline::VERSION)?;
        let baseline = parse_toml(&text)?;
        // Compiling its patterns checks them.
        BaselineMatcher::new(&baseline)?;
        Ok(baseline)
    };
    read().with_context(|| format!("cannot use the baseline {}", path.display()))
}

pub fn read_text(path: &Path, max: u64) -> Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?
        .take(max + 1)
        .read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= max, "it is over {} KiB", max >> 10);
    String::from_utf8(bytes)
        .ok()
        .context("it is not UTF-8; save it as UTF-8")
}

pub fn parse_toml<T: de::DeserializeOwned>(text: &str) -> Result<T> {
    let text = text.trim_start_matches('\u{feff}');
    toml::from_str(text).map_err(|error| {
        let line = error
            .span()
            .and_then(|span| text.get(..span.start))
            .map_or(0, |before| before.matches('\n').count());
        anyhow::anyhow!("line {}: {}", line + 1, error.message().trim())
    })
}

fn parse_versioned(text: &str, version: i64) -> Result<toml::Table> {
    let table: toml::Table = parse_toml(text)?;
    match table.get("version").and_then(toml::Value::as_integer) {
        Some(found) if found == version => Ok(table),
        Some(other) => bail!(
            "it has version {other}, and this release reads only {version}; upgrade sandtrail"
        ),
        None => bail!("it must start with `version = {version}`"),
    }
}

#[cfg(test)]
mod tests {
    use super::keys::KEYS;
    use super::*;

    #[test]
    fn the_example_names_every_key_and_gives_the_defaults() {
        let example = include_str!("../../deploy/config.toml");
        let uncommented: String = example
            .lines()
            .map(|line| {
                line.strip_prefix('#')
                    .filter(|rest| !rest.starts_with(' '))
                    .unwrap_or(line)
                    .to_owned()
                    + "\n"
            })
            .collect();
        let (config, warnings) = Config::parse(&uncommented).unwrap();
        assert!(
            warnings.is_empty()
                && KEYS.iter().all(|key| {
                    uncommented.contains(&format!("\n{} =", key.rsplit('.').next().unwrap()))
                        || uncommented.contains(&format!("[{key}]"))
                })
        );
        assert_eq!(
            format!("{:?}", config.retention),
            format!("{:?}", RetentionConfig::default())
        );
        assert_eq!(config.daemon.ring_size, DaemonConfig::default().ring_size);
    }

    /// The fixture is never edited: it stands for the configs that users already have.
    #[test]
    fn a_config_of_version_1_is_read_whole() {
        let (config, warnings) = Config::parse(include_str!("../fixtures/config-1.toml")).unwrap();
        assert!(
            warnings.is_empty()
                && config.daemon.exports.len() == 1
                && config.findings.rule.len() == 1,
            "{warnings:?}"
        );
    }

    #[test]
    fn a_file_from_windows_reads_like_any_other() {
        let (config, _) = Config::parse(
            "\u{feff}version = 1\r\n\r\n[retention]\r\nmax_total_size = '2 GiB'\r\nmax_age = '1w'",
        )
        .unwrap();
        assert_eq!(
            (
                config.retention.max_total_size,
                config.retention.max_age.as_secs()
            ),
            (2 << 30, 7 * 86_400)
        );
    }

    #[test]
    fn mistakes_are_named() {
        let (_, warnings) =
            Config::parse("version = 1\nlabels = []\n[daemon]\ncgroup = []").unwrap();
        assert!(
            warnings
                .iter()
                .any(|warning| warning.ends_with("did you mean daemon.cgroups?"))
        );
        assert!(
            warnings
                .iter()
                .any(|warning| warning.ends_with("did you mean daemon.labels?"))
        );
        let misspelt = "version = 1\n\
                        [[findings.silence]]\nrule = 'hiden-text'\n\
                        [[findings.silence]]\npth = 'a'";
        let (config, warnings) = Config::parse(misspelt).unwrap();
        assert!(
            config.findings.silence.len() == 1
                && warnings[0].ends_with("path?")
                && warnings[1].ends_with("hidden-text?")
        );
        let error = |text: &str| format!("{:#}", Config::parse(text).unwrap_err());
        assert!(
            error("version = 1\n[[findings.rule]]\nname = 'a'\npath = '['")
                .contains("number 1: \"**/[\" is no glob")
        );
        assert!(
            error("version = 2").contains("upgrade sandtrail") && error("").contains("version = 1")
        );
        assert!(
            error("version = 1\n[retention]\nmax_age = 'long'").starts_with("line 3: give an age")
        );
    }
}
