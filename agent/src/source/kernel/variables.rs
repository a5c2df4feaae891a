//! The few variables of a new program's environment that the probes pass on.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use sandtrail_common::kernel::{CALL_VARIABLES_MAX, CallVariables, NamePrefix};

use crate::agents;
use crate::event::{Net, Proxy};

/// The variables that name the tool call that a program runs for.
pub fn call_variable_names() -> &'static [&'static str] {
    static NAMES: LazyLock<Vec<&str>> = LazyLock::new(|| {
        let of_agents = agents::protocols().filter_map(|agent| agent.call_id_variable.as_deref());
        of_agents.chain(agents::GENERAL_CALL_VARIABLES).collect()
    });
    &NAMES
}

/// Encodes the names for the probes. One that does not fit is an error, since its calls would go
/// unrecognised.
pub fn encode_names(names: &[&str]) -> Result<CallVariables> {
    ensure!(
        names.len() <= CALL_VARIABLES_MAX,
        "the probes can look for at most {CALL_VARIABLES_MAX} variables that name a call"
    );
    let mut prefixes = [NamePrefix::EMPTY; CALL_VARIABLES_MAX];
    for (prefix, name) in prefixes.iter_mut().zip(names) {
        ensure!(
            name.len() < NamePrefix::LEN_MAX && is_made_of(name, "_"),
            "the variable name {name:?} must be 1 to {} letters, digits or underscores",
            NamePrefix::LEN_MAX - 1
        );
        *prefix = NamePrefix::new(&format!("{name}="));
    }
    Ok(prefixes)
}

fn parse_variables(bytes: &[u8]) -> impl Iterator<Item = (&str, &str)> {
    bytes
        .split(|byte| *byte == 0)
        .filter_map(|variable| str::from_utf8(variable).ok()?.split_once('='))
}

fn is_made_of(text: &str, punctuation: &str) -> bool {
    !text.is_empty()
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

/// A value that does not look like an id is left out.
pub fn call_variables(bytes: &[u8]) -> BTreeMap<String, String> {
    let names = call_variable_names();
    let wanted = parse_variables(bytes)
        .filter(|(name, value)| names.contains(name) && is_made_of(value, "_-.:|"));
    wanted
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .collect()
}

pub fn proxy_settings(bytes: &[u8]) -> Option<Proxy> {
    let mut proxy = Proxy::default();
    for (name, value) in parse_variables(bytes) {
        match &*name.to_ascii_uppercase() {
            "NO_PROXY" => {
                let hosts = value
                    .split([',', ' '])
                    .filter(|host| is_made_of(host, "_-.:/*[]"));
                proxy.except.extend(hosts.map(str::to_ascii_lowercase));
            }
            "HTTPS_PROXY" | "HTTP_PROXY" | "ALL_PROXY" => {
                // People leave a password's own `/` and `#` unescaped, so the last `@` is looked
                // for first.
                let server =
                    Net::from_endpoint(value.rsplit('@').next().unwrap_or_default().trim())
                        .endpoint();
                if is_made_of(&server, "_-.:[]") {
                    proxy.servers.push(server);
                }
            }
            _ => {}
        }
    }
    for list in [&mut proxy.servers, &mut proxy.except] {
        list.sort();
        list.dedup();
    }
    (!proxy.servers.is_empty()).then_some(proxy)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_is_kept_without_its_credentials() {
        let bytes = b"https_proxy=http://bot:a/b#c@Proxy.example:3128/\0HTTP_PROXY=\0NO_PROXY=.corp, 10.0.0.0/8\0SANDTRAIL_CALL=a";
        let Proxy { servers, except } = proxy_settings(bytes).unwrap();
        assert_eq!(
            [servers.join(" "), except.join(" ")],
            ["proxy.example:3128", ".corp 10.0.0.0/8"]
        );
        assert_eq!(
            Vec::from_iter(call_variables(bytes).into_keys()),
            ["SANDTRAIL_CALL"]
        );
        assert_eq!(proxy_settings(b"NO_PROXY=a"), None);
    }

    #[test]
    fn names_are_encoded_whole_or_refused() {
        use zerocopy::IntoBytes;

        let longest = "A".repeat(31);
        let [short, long, unused, ..] = encode_names(&["ID", &longest]).unwrap();
        assert_eq!(&short.bytes.as_bytes()[..4], b"ID=\0");
        assert_eq!(short.mask.as_bytes()[..4], [255, 255, 255, 0]);
        assert_eq!(long.bytes.as_bytes(), format!("{longest}=").as_bytes());
        assert_eq!(unused.mask, [0; 4]);
        assert!(encode_names(call_variable_names()).is_ok());
        for names in [&[&*"A".repeat(32)][..], &["A"; 9], &[""], &["A=B"]] {
            assert!(encode_names(names).is_err(), "{names:?}");
        }
    }
}
