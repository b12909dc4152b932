//! What the operating system says about processors and memory.

use std::num::NonZero;
use std::path::Path;
use std::{env, fs, thread};

use anyhow::{Context, Result};

/// `TRAINER_THREADS`, or else `OMP_NUM_THREADS`, or else an equal share of the usable processors.
pub fn threads_among(processes: usize) -> Result<usize> {
    let [ours, openmp] =
        ["TRAINER_THREADS", "OMP_NUM_THREADS"].map(|name| env::var(name).unwrap_or_default());
    let share = || (thread::available_parallelism().map_or(1, NonZero::get) / processes).max(1);
    Ok(stated_threads(&ours, &openmp)?.unwrap_or_else(share))
}

/// OpenMP's setting may be a list, one count for each level of nesting. OpenMP itself passes over a
/// bad one, such as the 0 that some containers set.
fn stated_threads(ours: &str, openmp: &str) -> Result<Option<usize>> {
    let count = |text: &str| text.trim().parse().ok().map(NonZero::get);
    if ours.trim().is_empty() {
        return Ok(openmp.split(',').next().and_then(count));
    }
    count(ours).map(Some).with_context(|| {
        format!("TRAINER_THREADS is {ours:?}; unset it or give a number of threads, 1 or more")
    })
}

/// The bytes that the process can still take, within the limits of its control groups.
pub fn available_memory() -> Option<usize> {
    let machine = kibibytes("/proc/meminfo", "MemAvailable:")?;
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    Some(group_headroom(Path::new("/sys/fs/cgroup"), &groups).unwrap_or(machine).min(machine))
}

pub fn resident_memory() -> Option<usize> {
    kibibytes("/proc/self/status", "VmRSS:")
}

pub fn peak_resident_memory() -> Option<usize> {
    kibibytes("/proc/self/status", "VmHWM:")
}

pub(super) fn processor_name() -> Option<String> {
    let text = fs::read_to_string("/proc/cpuinfo").ok()?;
    let (_, name) = text.lines().find(|line| line.starts_with("model name"))?.split_once(':')?;
    Some(name.trim().to_owned())
}

/// The least free memory under any limit on the way from the process's group to the root.
fn group_headroom(root: &Path, groups: &str) -> Option<usize> {
    let headroom = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (root, limit, usage, prefix) = match controllers {
            "" => (root.to_owned(), "memory.max", "memory.current", ""),
            "memory" => {
                (root.join("memory"), "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
            }
            _ => return None,
        };
        let free = |group: &Path| {
            let read = |name| fs::read_to_string(root.join(group).join(name)).ok();
            let number = |name| read(name)?.trim().parse::<usize>().ok();
            let statistics = read("memory.stat").unwrap_or_default();
            // Cached files count as used, but the kernel drops them on demand.
            let cached = ["active_file", "inactive_file"]
                .map(|name| field(&statistics, &format!("{prefix}{name}")).unwrap_or(0));
            Some(number(limit)?.saturating_sub(number(usage)?.saturating_sub(cached.iter().sum())))
        };
        Path::new(path.trim_start_matches('/')).ancestors().filter_map(free).min()
    };
    groups.lines().filter_map(headroom).min()
}

fn kibibytes(file: &str, name: &str) -> Option<usize> {
    Some(field(&fs::read_to_string(file).ok()?, name)? * 1024)
}

fn field(text: &str, name: &str) -> Option<usize> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_thread_count_comes_first_and_only_ours_can_be_an_error() {
        let settings = [("4", "2"), ("", " 8,2"), (" ", "0"), ("", "")];
        let counts = settings.map(|(ours, openmp)| stated_threads(ours, openmp).unwrap());
        assert_eq!(counts, [Some(4), Some(8), None, None]);
        assert!(stated_threads("0", "2").is_err() && stated_threads("many", "").is_err());
    }

    #[test]
    fn the_tightest_group_decides_and_cached_files_are_free() {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("jobs/memory.max", "1000\n"),
            ("jobs/memory.current", "700\n"),
            ("jobs/memory.stat", "anon 400\ninactive_file 200\nactive_file 100\n"),
            ("jobs/ours/memory.max", "max\n"),
            ("jobs/ours/memory.current", "50\n"),
            ("memory/memory.limit_in_bytes", "500\n"),
            ("memory/memory.usage_in_bytes", "300\n"),
            ("memory/memory.stat", "inactive_file 1\ntotal_inactive_file 20\n"),
        ] {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        assert_eq!(group_headroom(root.path(), "0::/jobs/ours\n"), Some(600));
        assert_eq!(group_headroom(root.path(), "5:cpu:/a\n4:memory:/unmounted\n"), Some(220));
        assert_eq!(group_headroom(root.path(), "0::/\n"), None);
    }
}
