//! How every HTTP client starts.

use std::path::Path;

use reqwest::{Client, ClientBuilder};
use url::Url;

/// One that speaks for sandtrail.
pub fn own() -> ClientBuilder {
    bare().user_agent(concat!("sandtrail/", env!("CARGO_PKG_VERSION")))
}

/// One that passes on another's requests.
pub fn bare() -> ClientBuilder {
    choose_cryptography();
    Client::builder().http1_only()
}

/// One for a container runtime. It must work on a host that has no certificates.
pub fn through_socket(socket: &Path) -> reqwest::Result<Client> {
    own()
        .tls_certs_only([])
        .unix_socket(socket.to_owned())
        .build()
}

/// Must come before any use of TLS.
pub fn choose_cryptography() {
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but is far quicker to build and cross-build"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// A URL as it may be shown: with no password and no query.
pub fn shown(url: &Url) -> String {
    format!(
        "{}{}",
        url.origin().ascii_serialization(),
        url.path().trim_end_matches('/')
    )
}
