//! The messages that wait for the server to read them.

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
        let ((sender, lines), bytes) = (
            mpsc::sync_channel::<String>(MESSAGES_MAX),
            Arc::new(AtomicUsize::new(0)),
        );
        let waiting = bytes.clone();
        std::thread::spawn(move || {
            lines.iter().try_for_each(|line| {
                let len = line.len();
                server
                    .write_all((line + "\n").as_bytes())
                    .map(|()| _ = waiting.fetch_sub(len, Ordering::Relaxed))
            })
        });
        ServerQueue { sender, bytes }
    }

    pub fn is_full(&self) -> bool {
        self.bytes.load(Ordering::Relaxed) >= BYTES_MAX
    }

    /// Returns whether there was room.
    pub fn push(&self, message: String) -> bool {
        let (len, is_full) = (message.len(), self.is_full());
        self.bytes.fetch_add(len, Ordering::Relaxed);
        let is_queued = !is_full && self.sender.try_send(message).is_ok();
        self.bytes
            .fetch_sub(if is_queued { 0 } else { len }, Ordering::Relaxed);
        is_queued
    }
}
