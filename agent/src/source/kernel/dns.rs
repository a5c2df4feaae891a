//! DNS questions, paired with their answers, and the names that they give to addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use foldhash::HashMap;
use simple_dns::rdata::RData;
use simple_dns::{Name, Packet, QTYPE, TYPE};

use crate::bounded_cache::BoundedCache;
use crate::event::text::Encoding;
use crate::event::{Dns, Event, GapReason, Kind, Source, Time};

/// How long a question waits for its answer before it is recorded without one.
const TIMEOUT: Duration = Duration::from_secs(5);
const PENDING_MAX: usize = 4096;
/// Servers take one question to a message. Far more than that is not DNS.
const QUESTIONS_MAX: u8 = 16;
const HEADER_LEN: usize = 12;
const RCODES: [&str; 6] = [
    "NOERROR", "FORMERR", "SERVFAIL", "NXDOMAIN", "NOTIMP", "REFUSED",
];

/// The socket, the message's id, the name and the type.
type QuestionKey = (u64, u16, String, String);

pub struct DnsLookups {
    pending: HashMap<QuestionKey, Event>,
    names: BoundedCache<IpAddr, String>,
}

impl DnsLookups {
    pub fn new() -> DnsLookups {
        DnsLookups {
            pending: HashMap::default(),
            names: BoundedCache::new(4096),
        }
    }

    pub fn name_of(&self, address: IpAddr) -> Option<String> {
        self.names.get(&address).cloned()
    }

    /// Handles a payload to or from port 53. `template` has the time and the socket's process.
    pub fn on_payload(
        &mut self,
        socket: u64,
        payload: &[u8],
        is_stream: bool,
        template: &Event,
        out: &mut Vec<Event>,
    ) {
        if let Some(count) = count_excess_questions(payload, is_stream) {
            let gap = Event::gap(
                template.time,
                Source::Kernel,
                GapReason::TableFull,
                Some(count),
            );
            out.push(Event {
                process: template.process.clone(),
                ..gap.with_problem("a DNS message has too many questions to record".into())
            });
        }
        for (id, dns) in messages(payload, is_stream)
            .into_iter()
            .filter_map(parse_message)
            .flatten()
        {
            let question = (socket, id, dns.name.clone(), dns.kind.clone());
            let event = |query: Event| {
                Event {
                    kind: Kind::DnsQuery,
                    ..query
                }
                .with(|detail| detail.dns = Some(dns.clone()))
            };
            if dns.rcode.is_some() {
                self.cache_names(&dns);
                // With no question, the query was redirected to another port on its way out, as
                // Docker does.
                let query = self.pending.remove(&question);
                out.push(event(query.unwrap_or_else(|| template.clone())));
            } else if self.pending.len() >= PENDING_MAX {
                out.push(event(template.clone()));
            } else {
                self.pending
                    .entry(question)
                    .or_insert_with(|| event(template.clone()));
            }
        }
    }

    fn cache_names(&mut self, dns: &Dns) {
        if dns.escaped {
            return;
        }
        for answer in dns.answers.iter().flatten() {
            if let Ok(address) = answer.parse::<IpAddr>() {
                self.names.insert(address.to_canonical(), dns.name.clone());
            }
        }
    }

    pub fn expire(&mut self, now: Time, out: &mut Vec<Event>) {
        out.extend(
            self.pending
                .extract_if(|_, query| query.time + TIMEOUT <= now)
                .map(|(_, query)| query),
        );
    }

    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }
}

/// Over TCP each message has its length in front, which is sometimes sent in a segment of its own.
fn messages(payload: &[u8], is_stream: bool) -> Vec<&[u8]> {
    let mut found = Vec::new();
    let mut rest = payload;
    while is_stream
        && let Some((len, after)) = rest.split_first_chunk()
        && let (message, after) = after.split_at(after.len().min(u16::from_be_bytes(*len).into()))
        && has_questions(message)
    {
        found.push(message);
        rest = after;
    }
    if found.is_empty() {
        vec![payload]
    } else {
        found
    }
}

fn has_questions(message: &[u8]) -> bool {
    message.len() > HEADER_LEN && message[4] == 0 && (1..=QUESTIONS_MAX).contains(&message[5])
}

/// The number of questions, if the payload is a valid message that is skipped for having too many.
fn count_excess_questions(payload: &[u8], is_stream: bool) -> Option<u64> {
    let count_in = |message: &[u8]| {
        let count = usize::from(u16::from_be_bytes(*message.get(4..)?.first_chunk()?));
        // The length check keeps other protocols on port 53 away from the parser.
        if count <= usize::from(QUESTIONS_MAX) || count > message.len() {
            return None;
        }
        Packet::parse(message).is_ok().then_some(count as u64)
    };
    if is_stream && let Some(count) = payload.get(2..).and_then(count_in) {
        return Some(count);
    }
    count_in(payload)
}

fn parse_message(message: &[u8]) -> Option<Vec<(u16, Dns)>> {
    if !has_questions(message) {
        return None;
    }
    // The question is worth having even when the records after it are cut short.
    let mut question_only = message.to_vec();
    question_only[6..HEADER_LEN].fill(0);
    let whole = Packet::parse(message);
    let truncated = whole.is_err();
    let packet = whole.or_else(|_| Packet::parse(&question_only)).ok()?;
    Some(
        packet
            .questions
            .iter()
            .map(|question| (packet.id(), describe(question, &packet, message, truncated)))
            .collect(),
    )
}

fn describe(
    question: &simple_dns::Question,
    packet: &Packet,
    message: &[u8],
    truncated: bool,
) -> Dns {
    let name = dotted_name(&question.qname);
    let answers: Vec<Vec<u8>> = packet
        .answers
        .iter()
        .filter_map(|record| answer(&record.rdata))
        .collect();
    let encoding = Encoding::for_all(answers.iter().chain([&name]).map(Vec::as_slice));
    let is_answer = message[2] & 0x80 != 0;
    let rcode = usize::from(message[3] & 0xf);
    Dns {
        name: encoding.text(&name),
        kind: match question.qtype {
            QTYPE::TYPE(TYPE::Unknown(number)) => format!("TYPE{number}"),
            QTYPE::TYPE(known) => format!("{known:?}"),
            other => format!("{other:?}"),
        },
        answers: is_answer.then(|| answers.iter().map(|answer| encoding.text(answer)).collect()),
        rcode: is_answer.then(|| {
            RCODES
                .get(rcode)
                .map_or_else(|| format!("RCODE{rcode}"), |name| (*name).to_owned())
        }),
        truncated: truncated && is_answer,
        escaped: encoding.escaped,
    }
}

fn answer(data: &RData) -> Option<Vec<u8>> {
    Some(match data {
        RData::A(record) => Ipv4Addr::from(record.address).to_string().into(),
        RData::AAAA(record) => Ipv6Addr::from(record.address).to_string().into(),
        RData::CNAME(record) => dotted_name(record),
        RData::NS(record) => dotted_name(record),
        RData::PTR(record) => dotted_name(record),
        RData::MX(record) => dotted_name(&record.exchange),
        RData::SRV(record) => dotted_name(&record.target),
        _ => return None,
    })
}

fn dotted_name(name: &Name) -> Vec<u8> {
    name.as_bytes()
        .collect::<Vec<_>>()
        .join(&b'.')
        .to_ascii_lowercase()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const QUESTION: &[u8] =
        b"\x00\x07\x01\x00\x00\x01\x00\x00\x00\x00\x00\x00\x03API\x04test\x00\x00\x01\x00\x01";

    fn reply() -> Vec<u8> {
        let mut reply = [
            QUESTION,
            b"\xc0\x0c\x00\x01\x00\x01\x00\x00\x00\x3c\x00\x04\x7f\x00\x00\x09",
        ]
        .concat();
        (reply[2], reply[7]) = (0x81, 1);
        reply
    }

    fn observe(payloads: &[&[u8]], is_stream: bool) -> (DnsLookups, Vec<Dns>) {
        let mut lookups = DnsLookups::new();
        let mut out = Vec::new();
        for payload in payloads {
            lookups.on_payload(
                1,
                payload,
                is_stream,
                &Event::new(Time(0), Kind::DnsQuery, Source::Kernel),
                &mut out,
            );
        }
        lookups.expire(Time::MAX, &mut out);
        (
            lookups,
            out.iter()
                .map(|event| event.detail().dns.clone().unwrap())
                .collect(),
        )
    }

    #[test]
    fn a_repeated_question_and_its_answer_are_one_event() {
        let (lookups, found) = observe(&[QUESTION, QUESTION, &reply()], false);
        assert_eq!(found.len(), 1);
        assert_eq!((&*found[0].name, &*found[0].kind), ("api.test", "A"));
        assert_eq!(found[0].answers, Some(vec!["127.0.0.9".into()]));
        assert_eq!(
            lookups.name_of([127, 0, 0, 9].into()).as_deref(),
            Some("api.test")
        );
    }

    #[test]
    fn a_stream_is_read_with_or_without_its_lengths() {
        let framed = [&[0, QUESTION.len() as u8], QUESTION].concat();
        let (_, found) = observe(&[&framed, &[0, reply().len() as u8], &reply()], true);
        assert_eq!(
            (found.len(), found[0].rcode.as_deref()),
            (1, Some("NOERROR"))
        );
    }

    #[test]
    fn each_question_gives_an_event() {
        let mut both = [QUESTION, b"\x01b\x00\x00\x10\x00\x01"].concat();
        both[5] = 2;
        assert_eq!(observe(&[&both], false).1.len(), 2);
    }

    #[test]
    fn a_message_with_too_many_questions_leaves_a_gap() {
        let extra = b"\x01b\x00\x00\x10\x00\x01".repeat(QUESTIONS_MAX.into());
        let mut message = [QUESTION, &extra].concat();
        message[5] = QUESTIONS_MAX + 1;
        let framed = [&[0, message.len() as u8], &message[..]].concat();
        let template = Event::new(Time(0), Kind::DnsQuery, Source::Kernel);
        for (payload, is_stream) in [(&message, false), (&message, true), (&framed, true)] {
            let mut out = Vec::new();
            DnsLookups::new().on_payload(1, payload, is_stream, &template, &mut out);
            assert_eq!(out.len(), 1);
            assert_eq!(out[0].detail().gap.as_ref().unwrap().count, Some(17));
        }
    }

    #[test]
    fn a_truncated_answer_keeps_its_question() {
        let (_, found) = observe(&[QUESTION, &reply()[..QUESTION.len() + 5]], false);
        assert_eq!(
            (found.len(), &*found[0].name, found[0].truncated),
            (1, "api.test", true)
        );
    }

    proptest! {
        #![proptest_config(crate::seeded(4000))]

        #[test]
        fn a_damaged_message_gives_at_most_its_questions(
            damage in prop::collection::vec((0..reply().len(), any::<u8>()), 1..4),
            len in 0..=reply().len(),
            is_stream: bool,
        ) {
            let mut message = reply();
            for (at, byte) in damage { message[at] = byte; }
            prop_assert!(observe(&[&message[..len]], is_stream).1.len() <= usize::from(QUESTIONS_MAX));
        }
    }
}
