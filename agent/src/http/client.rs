//! Builders for the HTTP clients that sandtrail uses.

use std::path::Path;

use reqwest::{Client, ClientBuilder};
use url::Url;

/// A client for sandtrail's own requests.
pub fn builder() -> ClientBuilder {
    forwarding_builder().user_agent(concat!("sandtrail/", env!("CARGO_PKG_VERSION")))
}

/// A client that adds no user agent, for forwarding another program's requests.
pub fn forwarding_builder() -> ClientBuilder {
    install_crypto_provider();
    Client::builder().http1_only()
}

/// A client for a container runtime's socket. It works on a host without CA certificates.
pub fn for_unix_socket(socket: &Path) -> reqwest::Result<Client> {
    builder()
        .tls_certs_only([])
        .unix_socket(socket.to_owned())
        .build()
}

/// Installs the TLS crypto provider. It must be called before any use of TLS.
pub fn install_crypto_provider() {
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but is far quicker to build and cross-build"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// Formats a URL for display, without its password and its query.
pub fn display_url(url: &Url) -> String {
    format!(
        "{}{}",
        url.origin().ascii_serialization(),
        url.path().trim_end_matches('/')
    )
}
