//! A bounded queue of messages for the server, so that a slow server does not block the bridge.

use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

const MESSAGES_MAX: usize = 1024;
const BYTES_MAX: usize = 64 << 20;

pub struct ServerQueue {
    sender: mpsc::SyncSender<String>,
    bytes: Arc<AtomicUsize>,
}

impl ServerQueue {
    /// The server's input is closed when the queue is dropped.
    pub fn new(mut server: impl Write + Send + 'static) -> ServerQueue {
        let (sender, lines) = mpsc::sync_channel::<String>(MESSAGES_MAX);
        let bytes = Arc::new(AtomicUsize::new(0));
        let queued_bytes = bytes.clone();
        std::thread::spawn(move || {
            for line in lines {
                let len = line.len();
                if server.write_all((line + "\n").as_bytes()).is_err() {
                    break;
                }
                queued_bytes.fetch_sub(len, Ordering::Relaxed);
            }
        });
        ServerQueue { sender, bytes }
    }

    pub fn is_full(&self) -> bool {
        self.bytes.load(Ordering::Relaxed) >= BYTES_MAX
    }

    /// Returns whether there was room.
    pub fn push(&self, message: String) -> bool {
        if self.is_full() {
            return false;
        }
        // Counted before it is sent, because the writer may subtract it at once.
        let len = message.len();
        self.bytes.fetch_add(len, Ordering::Relaxed);
        let is_queued = self.sender.try_send(message).is_ok();
        if !is_queued {
            self.bytes.fetch_sub(len, Ordering::Relaxed);
        }
        is_queued
    }
}
