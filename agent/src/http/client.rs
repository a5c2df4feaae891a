//! Builders for the HTTP clients that sandtrail uses.

use std::path::Path;

use reqwest::{Client, ClientBuilder};
use url::Url;

/// A client for sandtrail's own requests.
pub fn own() -> ClientBuilder {
    bare().user_agent(concat!("sandtrail/", env!("CARGO_PKG_VERSION")))
}

/// A client that adds no user agent, for forwarding another program's requests.
pub fn bare() -> ClientBuilder {
    choose_cryptography();
    Client::builder().http1_only()
}

/// A client for a container runtime's socket. It works on a host without CA certificates.
pub fn through_socket(socket: &Path) -> reqwest::Result<Client> {
    own()
        .tls_certs_only([])
        .unix_socket(socket.to_owned())
        .build()
}

/// Installs the TLS crypto provider. It must be called before any use of TLS.
pub fn choose_cryptography() {
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but is far quicker to build and cross-build"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// Formats a URL for display, without its password and its query.
pub fn shown(url: &Url) -> String {
    format!(
        "{}{}",
        url.origin().ascii_serialization(),
        url.path().trim_end_matches('/')
    )
}
