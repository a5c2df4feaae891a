//! The server name of a TLS ClientHello. Nothing is decrypted.

use rustls::server::Acceptor;

use super::{HostRequest, Reading};
use crate::event::Via;

/// The first byte of a record of the handshake.
pub const HANDSHAKE_RECORD: u8 = 0x16;
const CLIENT_HELLO: u8 = 1;
/// A record's header, and the type of the message in it.
const START_LEN: usize = 6;
/// What rustls allocates for the first bytes.
const FIRST_ALLOCATION: usize = 4096;

/// A ClientHello may span several packets, and several records.
#[derive(Default)]
pub struct HelloReader {
    acceptor: Acceptor,
    start: Vec<u8>,
    len: usize,
}

impl HelloReader {
    /// Takes the next bytes. A ClientHello need not have a server name.
    pub fn read(&mut self, mut bytes: &[u8], is_final: bool) -> Reading<Option<HostRequest>> {
        self.len += bytes.len();
        let missing = START_LEN - self.start.len();
        self.start.extend(bytes.iter().take(missing));
        while !bytes.is_empty() {
            if !matches!(self.acceptor.read_tls(&mut bytes), Ok(1..)) {
                return self.failure();
            }
            let accepted = match self.acceptor.accept() {
                Ok(Some(accepted)) => accepted,
                Ok(None) => continue,
                Err(_) => return self.failure(),
            };
            let hello = accepted.client_hello();
            let name = hello.server_name();
            let request = name.and_then(|name| HostRequest::new(name, None, Via::Tls));
            return Reading::Complete(request, 0);
        }
        if is_final {
            self.failure()
        } else {
            Reading::Incomplete
        }
    }

    pub fn buffered(&self) -> usize {
        self.len + FIRST_ALLOCATION
    }

    fn failure(&self) -> Reading<Option<HostRequest>> {
        match self.start[..] {
            [HANDSHAKE_RECORD, 3, _, _, _, CLIENT_HELLO] => {
                Reading::Unreadable("a TLS ClientHello")
            }
            _ => Reading::Foreign,
        }
    }
}
