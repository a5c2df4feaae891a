//! Puts the pieces of one direction of a TCP connection back in order.

use sandtrail_common::kernel::StreamPosition;

/// How many pieces that came before their predecessors are kept.
const EARLY_PIECES_MAX: usize = 4;

/// Sequence numbers wrap around, so they are only ever subtracted.
#[derive(Default)]
pub struct StreamBuffer {
    /// The sequence number at which the current turn began.
    turn_start: Option<u32>,
    /// The sequence number after the last byte that has arrived in order.
    end: u32,
    bytes: Vec<u8>,
    early: Vec<(u32, Vec<u8>)>,
    /// How many of the bytes that are still to come are not wanted.
    unwanted: usize,
}

impl StreamBuffer {
    /// The bytes that have arrived in order, and have not been consumed.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn buffered(&self) -> usize {
        let early: usize = self.early.iter().map(|(_, bytes)| bytes.len()).sum();
        self.bytes.len() + early
    }

    /// How much of the current turn has arrived.
    pub fn turn_len(&self) -> usize {
        self.end.wrapping_sub(self.turn_start.unwrap_or(self.end)) as usize
    }

    /// Whether a piece starts a new turn after bytes that were never seen.
    pub fn is_cut_off_by(&self, position: StreamPosition) -> bool {
        let is_new_turn = self.turn_start.is_some_and(|it| it != position.turn_start);
        is_new_turn && position.turn_start != self.end
    }

    pub fn push(&mut self, position: StreamPosition, bytes: &[u8]) {
        if self.turn_start != Some(position.turn_start) {
            if self.is_cut_off_by(position) {
                self.bytes.clear();
            }
            self.turn_start = Some(position.turn_start);
            self.end = position.turn_start;
            self.early.clear();
            self.unwanted = 0;
        }
        if !self.append(position.sequence, bytes) {
            if self.early.len() < EARLY_PIECES_MAX && self.unwanted != usize::MAX {
                self.early.push((position.sequence, bytes.to_vec()));
            }
            return;
        }
        let mut early = std::mem::take(&mut self.early);
        early.sort_by_key(|(sequence, _)| sequence.wrapping_sub(position.turn_start));
        early.retain(|(sequence, bytes)| !self.append(*sequence, bytes));
        self.early = early;
    }

    /// Drops `len` bytes, which need not all have arrived. A new turn ends what is left of them.
    pub fn consume(&mut self, len: usize) {
        if len >= self.bytes.len() {
            self.unwanted = self.unwanted.max(len - self.bytes.len());
            self.bytes = Vec::new();
        } else {
            self.bytes.drain(..len);
        }
    }

    /// Drops the rest of the current turn.
    pub fn skip_turn(&mut self) {
        self.bytes = Vec::new();
        self.early = Vec::new();
        self.unwanted = usize::MAX;
    }

    /// Returns false for a piece that does not reach back to what has arrived.
    fn append(&mut self, sequence: u32, bytes: &[u8]) -> bool {
        let Ok(repeated) = usize::try_from(self.end.wrapping_sub(sequence) as i32) else {
            return false;
        };
        let new = bytes.get(repeated..).unwrap_or_default();
        self.end = self.end.wrapping_add(new.len() as u32);
        let dropped = self.unwanted.min(new.len());
        if self.unwanted != usize::MAX {
            self.unwanted -= dropped;
        }
        self.bytes.extend(&new[dropped..]);
        true
    }
}
