//! The few variables of a new program's environment that the probes pass on.

use std::collections::BTreeMap;

use sandtrail_common::kernel::CALL_VARIABLES;

use crate::event::{Net, Proxy};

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
    let is_listed = |name: &str| {
        CALL_VARIABLES
            .iter()
            .any(|listed| listed.strip_suffix('=') == Some(name))
    };
    let wanted = parse_variables(bytes)
        .filter(|(name, value)| is_listed(name) && is_made_of(value, "_-.:|"));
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
}
