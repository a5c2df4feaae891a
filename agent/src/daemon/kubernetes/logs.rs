//! Pods' names from the kubelet, which links each container's log as `POD_NAMESPACE_CONTAINER-ID.log`.

use std::io;
use std::path::Path;

use super::PodContainer;
use crate::event::Container;

/// A long file name is cut at 255 bytes, which shortens the id. Fewer digits than this could match
/// another container.
const ID_LEN_MIN: usize = 12;

pub fn list(folder: &Path) -> io::Result<Vec<PodContainer>> {
    Ok(std::fs::read_dir(folder)?
        .flatten()
        .filter_map(|entry| parse(entry.file_name().to_str()?))
        .collect())
}

fn parse(name: &str) -> Option<PodContainer> {
    let (names, id) = name.strip_suffix(".log")?.rsplit_once('-')?;
    let mut names = names.splitn(3, '_');
    let found = PodContainer {
        pod: names.next()?.into(),
        namespace: names.next()?.into(),
        container: Container {
            id: id.into(),
            name: names.next().unwrap_or_default().into(),
            ..Container::default()
        },
        ..PodContainer::default()
    };
    (id.len() >= ID_LEN_MIN).then_some(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_names_its_pod_even_when_its_id_is_cut() {
        let log = parse("web-7d4b-x2_team-a_side-car-0123456789abcdef.log").unwrap();
        assert_eq!(
            [&log.pod, &log.namespace, &log.container.name],
            ["web-7d4b-x2", "team-a", "side-car"]
        );
        assert!(log.has_id(&"0123456789abcdef".repeat(4)) && !log.has_id(&"f".repeat(64)));
        assert_eq!(
            (parse("web_ns_c-0123.log"), parse("notes.txt")),
            (None, None)
        );
    }
}
