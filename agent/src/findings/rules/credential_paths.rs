//! Which paths hold credentials, and which programs are expected to read each.

use crate::event::text::{file_name, split_path};
use crate::findings::deed::is_vendored;
use crate::findings::family::Member;

const SSH: &[&str] = &[
    "ssh",
    "ssh-add",
    "ssh-agent",
    "ssh-keygen",
    "sshd",
    "scp",
    "sftp",
];
const ACCOUNTS: &[&str] = &[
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

pub struct CredentialPath {
    pub description: &'static str,
    /// The programs that normally read it.
    expected_readers: &'static [&'static str],
    /// Whether package managers normally read it too.
    is_for_packages: bool,
}

impl CredentialPath {
    pub fn at(path: &str) -> Option<CredentialPath> {
        let (folder, name) = split_path(path);
        let is_public = || {
            name.ends_with(".pub")
                || ["known_hosts", "config", "authorized_keys"]
                    .iter()
                    .any(|it| name.starts_with(it))
        };
        let is_sample = || {
            [
                ".example",
                ".sample",
                ".template",
                ".dist",
                ".test",
                ".defaults",
            ]
            .iter()
            .any(|end| name.ends_with(end))
        };
        let (description, expected_readers): (_, &[_]) = match (file_name(folder), name) {
            (".ssh", _) if !is_public() => ("an SSH key", SSH),
            (_, "id_rsa" | "id_dsa" | "id_ecdsa" | "id_ed25519") => ("an SSH key", SSH),
            ("ssh", _) if name.starts_with("ssh_host_") && name.ends_with("_key") => {
                ("the host's SSH key", SSH)
            }
            (".aws", "credentials") => ("AWS credentials", &["aws"]),
            ("cache", _) if folder.contains("/.aws/") => ("AWS credentials", &["aws"]),
            ("gcloud", "credentials.db" | "access_tokens.db")
            | (_, "application_default_credentials.json") => {
                ("Google Cloud credentials", &["gcloud", "gsutil"])
            }
            (".azure", "accessTokens.json" | "msal_token_cache.json") => {
                ("Azure credentials", &["az"])
            }
            (".kube", "config") | ("kubernetes", "admin.conf") => {
                ("Kubernetes credentials", &["helm", "kubectl"])
            }
            (".docker", "config.json") | ("containers", "auth.json") => {
                ("a registry login", &["buildah", "docker", "podman"])
            }
            ("gh", "hosts.yml") => ("a GitHub token", &["gh"]),
            (_, ".git-credentials") => ("git passwords", &["git"]),
            (_, ".netrc") => ("passwords", &["git", "wget"]),
            (_, ".npmrc" | ".pypirc") | (".cargo" | ".gem", "credentials" | "credentials.toml") => {
                ("a registry token", &["git"])
            }
            (_, ".pgpass" | ".my.cnf") => ("database passwords", &["mysql", "pg_dump", "psql"]),
            (_, ".vault-token") => ("a Vault token", &["vault"]),
            ("private-keys-v1.d", _) | (".gnupg", "secring.gpg") => {
                ("a GPG key", &["gpg", "gpg-agent"])
            }
            ("etc", "shadow" | "gshadow") if folder == "/etc" => ("password hashes", ACCOUNTS),
            (".claude", ".credentials.json")
            | (".codex" | "opencode", "auth.json")
            | (".gemini", "oauth_creds.json") => ("an agent's login", &[]),
            (_, "credentials.json" | "service-account.json") => ("credentials", &["git"]),
            _ if name == ".env" || (name.starts_with(".env.") && !is_sample()) => {
                ("an application's secrets", &["git"])
            }
            _ if [".key", ".p12", ".pfx", "key.pem"]
                .iter()
                .any(|end| name.ends_with(end))
                && !name.contains("pub") =>
            {
                ("a private key", &["git"])
            }
            _ if folder.starts_with("/run/secrets") && !["ca.crt", "namespace"].contains(&name) => {
                ("a mounted secret", &[])
            }
            _ => return None,
        };
        let is_for_packages = name == ".netrc" || description == "a registry token";
        (!is_vendored(path)).then_some(CredentialPath {
            description,
            expected_readers,
            is_for_packages,
        })
    }

    /// Recognises a folder of credentials, whose renaming moves them all.
    pub fn folder_at(path: &str) -> Option<CredentialPath> {
        let holds_some = [
            ".aws", ".azure", ".docker", ".gnupg", ".kube", ".ssh", "gcloud",
        ]
        .contains(&file_name(path));
        holds_some.then_some(CredentialPath {
            description: "a folder of credentials",
            expected_readers: &[],
            is_for_packages: false,
        })
    }

    pub fn is_expected_reader(&self, program: &Member) -> bool {
        program.is_one_of(self.expected_readers)
            || (self.is_for_packages && program.is_package_manager())
    }
}
