//! Finding pods' names without the Kubernetes API.
//!
//! The kubelet links each container's log as `POD_NAMESPACE_CONTAINER-ID.log`.

use std::io;
use std::path::Path;

/// A long file name is cut at 255 bytes, which shortens the id. Fewer digits than this could match
/// another container.
const ID_LEN_MIN: usize = 12;

#[derive(Debug, PartialEq)]
pub struct PodLog {
    pub pod: String,
    pub namespace: String,
    id_start: String,
}

impl PodLog {
    pub fn is_of(&self, container: &str) -> bool {
        container.starts_with(&self.id_start)
    }
}

pub fn logs(folder: &Path) -> io::Result<Vec<PodLog>> {
    Ok(std::fs::read_dir(folder)?
        .flatten()
        .filter_map(|entry| parse(entry.file_name().to_str()?))
        .collect())
}

fn parse(name: &str) -> Option<PodLog> {
    let (names, id) = name.strip_suffix(".log")?.rsplit_once('-')?;
    let mut names = names.splitn(3, '_');
    let log = PodLog {
        pod: names.next()?.into(),
        namespace: names.next()?.into(),
        id_start: id.into(),
    };
    (id.len() >= ID_LEN_MIN).then_some(log)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_names_its_pod_even_when_its_id_is_cut() {
        let log = parse("web-7d4b-x2_team-a_side-car-0123456789abcdef.log").unwrap();
        assert_eq!((&*log.pod, &*log.namespace), ("web-7d4b-x2", "team-a"));
        assert!(log.is_of(&"0123456789abcdef".repeat(4)) && !log.is_of(&"f".repeat(64)));
        assert_eq!(
            (parse("web_ns_c-0123.log"), parse("notes.txt")),
            (None, None)
        );
    }
}
