//! A minute of opens over many paths: what is stored, in how much memory, how soon it is shown, and
//! how fast it is queried.

use std::ffi::CString;
use std::io::{BufRead, BufReader};
use std::time::{Duration, Instant, SystemTime};

use super::measured_run::MeasuredRun;
use super::{Spread, measure, spread};
use crate::harness::mcp::McpClient;
use crate::harness::{Fixture, RunExt, action, field_text, linux};

const PATHS: usize = 50_000;

fn path(number: usize) -> String {
    format!("tree/module-{}/file-{number}.rs", number % 100)
}

fn env_number(name: &str) -> f64 {
    std::env::var(name).unwrap().parse().unwrap()
}

/// Two processes share `RATE` opens a second between them, and a third opens the marker every 10
/// ms.
fn produce() {
    let paths = Vec::from_iter((0..PATHS).map(|number| CString::new(path(number)).unwrap()));
    let started = Instant::now();
    let rate = env_number("RATE") / 2.0;
    let span = Duration::from_secs_f64(env_number("SECONDS"));
    let flood = |half: &[CString]| {
        if rate <= 0.0 {
            return;
        }
        for (count, path) in half.iter().cycle().enumerate() {
            if count % 512 == 0 && started.elapsed() >= span {
                break;
            }
            let file = sys!(SYS_openat, libc::AT_FDCWD, path.as_ptr(), libc::O_RDONLY);
            sys!(SYS_close, file);
            if count % 512 == 0 {
                std::thread::sleep(
                    Duration::from_secs_f64(count as f64 / rate).saturating_sub(started.elapsed()),
                );
            }
        }
    };
    let producers: Vec<_> = paths
        .chunks(PATHS / 2)
        .map(|half| linux::fork(|| flood(half)))
        .collect();
    while started.elapsed() < span {
        drop(std::fs::File::open("marker"));
        std::thread::sleep(Duration::from_millis(10));
    }
    for child in producers {
        linux::wait(child);
    }
}

/// The milliseconds from each open of the marker to its line.
fn watch(fixture: &Fixture) -> std::thread::JoinHandle<Vec<f64>> {
    let mut watch = fixture
        .sandtrail(&["watch", "measured", "--path", "*/marker", "--json"])
        .spawn_piped();
    std::thread::spawn(move || {
        let delay = |line: String| {
            let now = SystemTime::now()
                .duration_since(SystemTime::UNIX_EPOCH)
                .unwrap()
                .as_secs_f64();
            let second: f64 = field_text(&line.parse().unwrap(), "time")[17..29]
                .parse()
                .unwrap();
            (now - second).rem_euclid(60.0) * 1000.0
        };
        let delays = BufReader::new(watch.stdout.take().unwrap())
            .lines()
            .map_while(Result::ok)
            .map(delay)
            .collect();
        watch.wait().unwrap();
        delays
    })
}

pub fn run(fixture: &Fixture) {
    for folder in 0..100 {
        std::fs::create_dir_all(fixture.work_dir.join(format!("tree/module-{folder}"))).unwrap();
    }
    for path in (0..PATHS).map(path).chain(["marker".into()]) {
        fixture.write(&path, "");
    }
    fixture.write("produce", &format!("exec {}", action::script(produce)));
    let within_tool_call = || {
        drop(
            McpClient::start_with(std::process::Command::new(
                std::env::var("SANDTRAIL").unwrap(),
            ))
            .call("sh produce"),
        )
    };
    println!("\ntwo processes open {PATHS} paths in turn, within one call");
    for (name, rate, seconds, is_watched) in [
        ("at rest", 0.0, 10.0, true),
        ("flat out", 1e9, 20.0, true),
        ("flat out", 1e9, 60.0, false),
    ] {
        let settings = [
            ("RATE", f64::to_string(&rate)),
            ("SECONDS", f64::to_string(&seconds)),
        ];
        let mut recorded = MeasuredRun::start(fixture, &action::script(within_tool_call), |run| {
            run.envs(settings)
        });
        let watch = is_watched.then(|| watch(fixture));
        let (cpu, [run_mb, collector_mb, together]) = recorded.measure();
        let (listing, lost) = recorded.finish();
        let rate = listing["events"].as_f64().unwrap() / seconds;
        println!(
            "  {name}, {seconds} s: {rate:.0} stored a second, {lost} lost, {:.0}% of a core",
            cpu / seconds * 100.0
        );
        println!(
            "    {run_mb:.0} MB resident in `run` and {collector_mb:.0} in its collector; \
             {together:.0} for both by PSS"
        );
        if let Some(mut delays) = watch.map(|watch| watch.join().unwrap()) {
            delays.sort_by(f64::total_cmp);
            let [median, slow] = [50, 99].map(|share| delays[delays.len() * share / 100]);
            println!(
                "    a marker is in `watch --path` after {median:.0} ms, \
                 and {slow:.0} ms at the 99th percentile"
            );
        }
    }
    let listing = &fixture.query(&["sandboxes"])[0];
    println!(
        "\nqueries on those {} events, beside `events`, which reads each: medians of 5 rounds",
        listing["events"]
    );
    let (reading, _) = measure(fixture, "$SANDTRAIL events --type gap");
    for query in [
        &format!("why --sandbox measured {}", path(7)),
        "calls",
        "findings",
    ] {
        let Spread { median, min, max } = spread(
            (0..5)
                .map(|_| measure(fixture, &format!("$SANDTRAIL {query}")).0)
                .collect(),
        );
        println!(
            "  {:<9} {median:.2} s ({min:.2} to {max:.2})  {:.2}x",
            query.split(' ').next().unwrap(),
            median / reading
        );
    }
}
