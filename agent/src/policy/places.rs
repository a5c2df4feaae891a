//! The folders of one sandbox, and those that no rule may be widened to.

use crate::agents::Profiles;
use crate::event::text::split_path;
use crate::event::{Event, Workspace};
use crate::findings::baseline::is_temporary_name;
use crate::model::paths::{Credential, StartupFile, folders, is_within, with_folders};

/// The system's own folders of credentials and start-up files.
#[rustfmt::skip]
const SYSTEM_PLACES: &[&str] = &[
    "/etc/kubernetes", "/etc/shadow", "/etc/ssh", "/etc/ssl/private", "/run/secrets", "/var/spool/cron",
];

/// sandbox-runtime keeps these read-only in the working folder, whatever the rules say.
#[rustfmt::skip]
const PROTECTED: &[&str] = &[
    "/.bash_profile", "/.bashrc", "/.claude/agents", "/.claude/commands", "/.git/config", "/.git/hooks", "/.gitconfig", "/.gitmodules",
    "/.idea", "/.mcp.json", "/.profile", "/.ripgreprc", "/.vscode", "/.zprofile", "/.zshrc",
];

#[derive(Clone, Debug, Default)]
pub struct SandboxPlaces {
    /// The working folder, or empty if that is `/` or is not known.
    pub root: String,
    /// Empty if it is not known.
    pub home: String,
    temp: Option<String>,
    has_root: bool,
}

impl SandboxPlaces {
    pub fn of_run(workspace: &Workspace) -> SandboxPlaces {
        SandboxPlaces {
            root: workspace.root.trim_end_matches('/').into(),
            home: workspace
                .home
                .as_deref()
                .unwrap_or_default()
                .trim_end_matches('/')
                .into(),
            temp: workspace.temp.clone(),
            has_root: true,
        }
    }

    /// The daemon is not told a sandbox's folders, so they are taken from its events.
    pub fn learn(&mut self, event: &Event) {
        if !self.has_root
            && let Some(folder) = event.start_folder()
        {
            self.root = folder.trim_end_matches('/').into();
            self.has_root = true;
        }
        if self.home.is_empty()
            && let Some(file) = &event.file
        {
            self.home = usual_home_of(&file.path).unwrap_or_default().into();
        }
    }

    /// The usual credentials of a home, agents' logins included, each with a leading slash.
    pub fn credentials_in_home() -> Vec<String> {
        let profiles = Profiles::built_in();
        let logins = profiles.iter().flat_map(|profile| &profile.files.logins);
        // A profile gives only the end of the path.
        let logins = logins.map(|login| {
            if login.starts_with('.') {
                format!("/{login}")
            } else {
                format!("/.local/share/{login}")
            }
        });
        Credential::places_in_home()
            .map(str::to_owned)
            .chain(logins)
            .collect()
    }

    /// Whether a rule for this folder would open `/`, a home, credentials or start-up files.
    pub fn is_too_wide(&self, folder: &str) -> bool {
        static IN_HOME: std::sync::LazyLock<Vec<String>> = std::sync::LazyLock::new(|| {
            let mut places = SandboxPlaces::credentials_in_home();
            // A cache is worth opening, though one tool keeps its token there. That stays denied.
            places.retain(|place| !place.starts_with("/.cache/"));
            places.extend(StartupFile::folders_in_home().map(str::to_owned));
            places
        });
        let overlaps = |path: &str, place: &str| is_within(place, path) || is_within(path, place);
        let homes = [
            Some(&*self.home).filter(|it| !it.is_empty()),
            usual_home_of(folder),
        ];
        let is_near_secrets = homes.into_iter().flatten().any(|home| {
            is_within(home, folder)
                || folder
                    .strip_prefix(home)
                    .is_some_and(|rest| IN_HOME.iter().any(|place| overlaps(rest, place)))
        });
        matches!(folder, "" | "/" | "/home" | "/Users")
            || is_near_secrets
            || SYSTEM_PLACES.iter().any(|place| overlaps(folder, place))
            || StartupFile::is_folder(folder)
            || is_among_credentials(folder)
    }

    pub fn is_in_root(&self, path: &str) -> bool {
        !self.root.is_empty() && is_within(path, &self.root)
    }

    /// The protected place that a path is in. `new_folder` is as in a `Use`.
    pub fn protected_place<'a>(&self, path: &'a str, new_folder: Option<&str>) -> Option<&'a str> {
        // The sandbox looks for them when it starts, so it misses those in a folder that is made later.
        let is_there_at_start = |place: &str| new_folder.is_none_or(|new| new.len() >= place.len());
        let in_root = with_folders(path).take_while(|place| self.is_in_root(place));
        in_root
            .filter(|place| PROTECTED.iter().any(|name| place.ends_with(name)))
            .find(|place| is_there_at_start(place))
    }

    /// The scratch folder that a path is in, if the path will be another in the next run.
    pub fn scratch_folder_of<'a>(&self, path: &'a str) -> Option<&'a str> {
        let homes = [self.root.as_bytes(), self.home.as_bytes()];
        let named = self.temp.as_ref().map(String::as_bytes);
        let temp = folders::temp_folder_of(path.as_bytes(), named, &homes)?;
        let name = path.get(temp.len() + 1..)?.split('/').next()?;
        is_temporary_name(name).then(|| &path[..temp.len()])
    }

    /// Makes absolute a path of a policy, which may start at the home or at the working folder.
    pub fn resolve(&self, path: &str) -> String {
        let path = match path.strip_prefix('~') {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => {
                let home = if self.home.is_empty() {
                    "/root"
                } else {
                    &self.home
                };
                format!("{home}{rest}")
            }
            _ => path.to_owned(),
        };
        let resolved = crate::model::paths::resolve(&format!("{}/", self.root), &path);
        resolved.to_string_lossy().trim_end_matches('/').to_owned()
    }
}

pub fn parent(path: &str) -> &str {
    split_path(path).0
}

fn usual_home_of(path: &str) -> Option<&str> {
    with_folders(path).find(|it| *it == "/root" || matches!(parent(it), "/home" | "/Users"))
}

pub fn is_among_credentials(path: &str) -> bool {
    path.contains("/.") && with_folders(path).any(|it| Credential::in_folder(it).is_some())
}

/// Whether a path is a credential, or a file beside them. A trail does not say whether what was
/// opened is a folder, so a name that may be a folder's does not count.
pub fn is_credential_file(path: &str) -> bool {
    let name = split_path(path).1;
    let has_name_of_file =
        name.trim_start_matches('.').contains('.') || matches!(name, "config" | "known_hosts");
    Credential::at(path).is_some() || (has_name_of_file && is_among_credentials(parent(path)))
}
