//! The files that hold credentials.

use std::sync::LazyLock;

use regex::Regex;

use super::{any_of, is_vendored};
use crate::event::File;
use crate::event::text::{file_name, split_path};

/// Folders that hold credentials among other files.
const CREDENTIAL_FOLDERS: &[&str] = &[
    "/.aws",
    "/.azure",
    "/.config/gcloud",
    "/.gnupg",
    "/.kube",
    "/.ssh",
];
/// Where credentials usually are in a home, beside those folders.
#[rustfmt::skip]
const HOME_FILES: &[&str] = &[
    "/.cache/huggingface/token", "/.cargo/credentials.toml", "/.config/gh/hosts.yml", "/.config/git/credentials", "/.docker/config.json",
    "/.git-credentials", "/.gradle/gradle.properties", "/.m2/settings.xml", "/.netrc", "/.npmrc", "/.pgpass", "/.pypirc",
    "/.terraform.d/credentials.tfrc.json",
];
/// More places that are worth showing, though not every file in them is a credential.
const SENSITIVE_PARTS: &[&str] = &[
    "/.config/gh/",
    "/etc/gshadow",
    "/etc/kubernetes",
    "/etc/shadow",
    "/etc/ssh/ssh_host",
    "/etc/ssl/private",
    "/etc/sudoers",
    "/run/secrets",
];

const SSH_PROGRAMS: &[&str] = &[
    "scp",
    "sftp",
    "ssh",
    "ssh-add",
    "ssh-agent",
    "ssh-keygen",
    "sshd",
];
const ACCOUNT_PROGRAMS: &[&str] = &[
    "chage",
    "login",
    "passwd",
    "sshd",
    "su",
    "sudo",
    "unix_chkpwd",
    "useradd",
    "usermod",
    "visudo",
];

#[derive(Clone, Copy, Debug)]
pub struct Credential {
    /// What a finding calls it.
    pub description: &'static str,
    /// The programs that are expected to read it.
    pub readers: &'static [&'static str],
    /// Package managers are expected to read it too.
    pub is_for_packages: bool,
}

impl Credential {
    /// The credential that an event's `file.path` names, which may be an agent's login.
    pub fn of(file: &File) -> Option<Credential> {
        if file.agent_login && !is_vendored(&file.path) {
            return Some(Credential::new("an agent's login", &[]));
        }
        Credential::at(&file.path).or_else(|| Credential::at(file.alias.as_ref()?))
    }

    /// By the path alone.
    pub fn at(path: &str) -> Option<Credential> {
        let credential = by_name(path)?;
        if is_vendored(path) {
            return None;
        }
        Some(credential)
    }

    /// The usual files and folders of credentials in a home, each with a leading slash.
    pub fn places_in_home() -> impl Iterator<Item = &'static str> {
        CREDENTIAL_FOLDERS.iter().chain(HOME_FILES).copied()
    }

    /// For a folder that is renamed with all that is in it.
    pub fn in_folder(path: &str) -> Option<Credential> {
        let name = file_name(path);
        if name == ".docker"
            || CREDENTIAL_FOLDERS
                .iter()
                .any(|folder| file_name(folder) == name)
        {
            return Some(Credential::new("a folder of credentials", &[]));
        }
        None
    }

    fn new(description: &'static str, readers: &'static [&'static str]) -> Credential {
        Credential {
            description,
            readers,
            is_for_packages: false,
        }
    }

    fn for_packages(self) -> Credential {
        Credential {
            is_for_packages: true,
            ..self
        }
    }
}

/// True of every credential, and of the files that lie beside them or are named like them.
pub(super) fn may_hold_secrets(path: &str) -> bool {
    static PLACES: LazyLock<Regex> =
        LazyLock::new(|| any_of(&[CREDENTIAL_FOLDERS, SENSITIVE_PARTS]));
    let name = file_name(path);
    by_name(path).is_some()
        || PLACES.is_match(path)
        || matches!(name, "credentials" | "credentials.toml")
        || name.starts_with(".env.")
        || name.ends_with(".key")
}

fn by_name(path: &str) -> Option<Credential> {
    let (folder, name) = split_path(path);
    let new = Credential::new;
    Some(match (file_name(folder), name) {
        (".ssh", _) if !is_public_ssh_file(name) => new("an SSH key", SSH_PROGRAMS),
        (_, "id_rsa" | "id_dsa" | "id_ecdsa" | "id_ed25519") => new("an SSH key", SSH_PROGRAMS),
        ("ssh", _) if name.starts_with("ssh_host_") && name.ends_with("_key") => {
            new("the host's SSH key", SSH_PROGRAMS)
        }
        (".aws", "credentials") => new("AWS credentials", &["aws"]),
        ("cache", _) if folder.contains("/.aws/") => new("AWS credentials", &["aws"]),
        ("gcloud", "credentials.db" | "access_tokens.db")
        | (_, "application_default_credentials.json") => {
            new("Google Cloud credentials", &["gcloud", "gsutil"])
        }
        (".azure", "accessTokens.json" | "msal_token_cache.json") => {
            new("Azure credentials", &["az"])
        }
        (".kube", "config") | ("kubernetes", "admin.conf") => {
            new("Kubernetes credentials", &["helm", "kubectl"])
        }
        (".docker", "config.json") | ("containers", "auth.json") => {
            new("a registry login", &["buildah", "docker", "podman"])
        }
        ("gh", "hosts.yml") => new("a GitHub token", &["gh"]),
        (_, ".git-credentials") => new("git passwords", &["git"]),
        (_, ".netrc") => new("passwords", &["git", "wget"]).for_packages(),
        (_, ".npmrc" | ".pypirc") | (".cargo" | ".gem", "credentials" | "credentials.toml") => {
            new("a registry token", &["git"]).for_packages()
        }
        (_, ".pgpass" | ".my.cnf") => new("database passwords", &["mysql", "pg_dump", "psql"]),
        (_, ".envrc" | ".dev.vars" | ".flaskenv") => {
            new("an application's secrets", &["direnv", "git"])
        }
        (_, "credentials.tfrc.json" | ".terraformrc") => {
            new("a Terraform token", &["terraform", "tofu"])
        }
        (_, "terraform.tfstate") => new(
            "Terraform's state, with its secrets",
            &["git", "terraform", "tofu"],
        ),
        ("huggingface" | ".huggingface", "token" | "stored_tokens") => {
            new("a Hugging Face token", &["hf", "huggingface-cli"])
        }
        ("git", "credentials") => new("git passwords", &["git"]),
        ("glab-cli", "config.yml") | (".config", "hub") => {
            new("a token for a git host", &["glab", "hub"])
        }
        ("rclone", "rclone.conf") | (_, ".s3cfg" | ".boto") => {
            new("storage credentials", &["gsutil", "rclone", "s3cmd"])
        }
        ("doctl", "config.yaml")
        | (".fly", "config.yml")
        | (".oci", "config")
        | ("com.vercel.cli", "auth.json")
        | ("netlify", "config.json")
        | (_, ".databrickscfg" | ".sentryclirc") => new(
            "a cloud token",
            &[
                "databricks",
                "doctl",
                "fly",
                "flyctl",
                "netlify",
                "oci",
                "sentry-cli",
                "vercel",
            ],
        ),
        ("config", "default.toml") if folder.contains(".wrangler/") => {
            new("a cloud token", &["wrangler"])
        }
        ("stripe", "config.toml") | (".kaggle", "kaggle.json") => {
            new("an API key", &["kaggle", "stripe"])
        }
        (".m2", "settings.xml" | "settings-security.xml") | (".gradle", "gradle.properties") => {
            new("a registry token", &["gradle", "java", "mvn"])
        }
        ("composer" | ".composer", "auth.json")
        | ("pypoetry", "auth.toml")
        | ("NuGet", "NuGet.Config") => new("a registry token", &["dotnet"]).for_packages(),
        ("age", "keys.txt") => new("an age key", &["age", "sops"]),
        ("keyrings", _) if name.ends_with(".keyring") => {
            new("a keyring", &["gnome-keyring-daemon"])
        }
        (_, "Login Data" | "logins.json" | "key4.db" | "cookies.sqlite") => new(
            "a browser's logins",
            &[
                "chrome",
                "chromium",
                "firefox",
                "firefox-esr",
                "headless_shell",
            ],
        ),
        _ if name.ends_with(".gpg") && folder.contains("/.password-store") => {
            new("passwords", &["gpg"])
        }
        _ if name.ends_with(".kdbx") => new("passwords", &["keepassxc"]),
        (_, ".vault-token") => new("a Vault token", &["vault"]),
        ("private-keys-v1.d", _) | (".gnupg", "secring.gpg") => {
            new("a GPG key", &["gpg", "gpg-agent"])
        }
        (_, "shadow" | "gshadow") if folder == "/etc" => new("password hashes", ACCOUNT_PROGRAMS),
        (_, "credentials.json" | "service-account.json") => new("credentials", &["git"]),
        _ if is_env_file(name) => new("an application's secrets", &["git"]),
        _ if is_private_key(name) => new("a private key", &["git"]),
        _ if folder.starts_with("/run/secrets") && !matches!(name, "ca.crt" | "namespace") => {
            new("a mounted secret", &[])
        }
        _ => return None,
    })
}

fn is_public_ssh_file(name: &str) -> bool {
    let starts = ["known_hosts", "config", "authorized_keys"];
    name.ends_with(".pub") || starts.iter().any(|start| name.starts_with(start))
}

fn is_env_file(name: &str) -> bool {
    const SAMPLES: [&str; 6] = [
        ".example",
        ".sample",
        ".template",
        ".dist",
        ".test",
        ".defaults",
    ];
    name == ".env"
        || name == "secrets.env"
        || (name.starts_with(".env.") && !SAMPLES.iter().any(|end| name.ends_with(end)))
}

fn is_private_key(name: &str) -> bool {
    // This runs for every open, and one comparison of four bytes is cheaper than one for each ending.
    let has_key_ending = match name.as_bytes().last_chunk() {
        Some(b".key" | b".p12" | b".pfx" | b".ppk") => true,
        Some(b".pem") => name.ends_with("key.pem"),
        _ => false,
    };
    has_key_ending && !name.contains("pub")
}
