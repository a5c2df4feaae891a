//! Tests that the report says where it cuts a list.

use super::*;
use crate::event::{Event, Net, Source};
use crate::trail::{TrailHeader, TrailWriter};
use crate::view::text::and_more;

fn report_on(events: &[Event]) -> SandboxReport {
    let folder = tempfile::tempdir().unwrap();
    let header = TrailHeader::new("test".into(), None, Time(0));
    let mut writer = TrailWriter::create(folder.path(), &header, None).unwrap();
    writer.append(events).unwrap();
    let mut reader = TrailReader::open(writer.path()).unwrap();
    SandboxReport::read(&mut reader, Arc::default()).unwrap()
}

#[test]
fn a_cut_list_of_hosts_is_marked() {
    let connect = |number: usize| {
        let net = Net::from_endpoint(&format!("host{number}.example:443"));
        Event::new(Time(1), Kind::NetConnect, Source::Kernel).with(|detail| detail.net = Some(net))
    };
    for total in [facts::HOSTS_MAX - 1, facts::HOSTS_MAX + 1] {
        let report = report_on(&Vec::from_iter((0..total).map(connect)));
        assert_eq!(report.hosts().len(), total.min(facts::HOSTS_MAX));
        for text in [report.html(), report.markdown()] {
            for phrase in ["At least 2,000 addresses", "Only the first 2,000 names"] {
                assert_eq!(text.contains(phrase), total > facts::HOSTS_MAX, "{phrase}");
            }
        }
    }
}

#[test]
fn a_cut_list_of_problems_is_marked() {
    let problem = Event::health(Time(1), "otlp", Some("it is down".into()));
    assert!(report_on(&vec![problem; 207]).html().contains(&and_more(7)));
}
