//! Cuts a job into tasks that shrink toward its end, which is guided self-scheduling (Polychronopoulos and Kuck, 1987).
//!
//! Threads claim the tasks in order. The first are long runs of memory, which stream best. The last are so short that
//! nobody waits long for an efficiency core that has taken one.

use std::ops::Range;

/// How many times slower than the others a core may be, and still hold nobody up.
const SLOWDOWN: usize = 3;
/// Below this many bytes times rows, waking another thread costs more than it saves.
const SMALLEST_TASK: usize = 32 << 10;

/// The work of a job that is in no task yet, in bytes that are read times the rows that they serve.
pub(super) struct Backlog {
    left: usize,
    threads: usize,
}

/// Equal pieces of work, which follow one another in memory.
pub(super) struct Pieces {
    pub range: Range<usize>,
    /// Of each one.
    pub work: usize,
    /// A task has a multiple of this many, unless it is the last.
    pub multiple: usize,
    /// The most that a task should have.
    pub most: usize,
}

impl Backlog {
    pub(super) fn new(work: usize, threads: usize) -> Self {
        Self { left: work, threads }
    }

    /// What a slow core gets done while the others do all the rest.
    pub(super) fn share(&self) -> usize {
        (self.left / (1 + SLOWDOWN * (self.threads - 1))).max(SMALLEST_TASK)
    }

    pub(super) fn left(&self) -> usize {
        self.left
    }

    pub(super) fn hand_out(&mut self, work: usize) {
        self.left -= work;
    }

    /// The job's next tasks.
    pub(super) fn cut(&mut self, pieces: Pieces) -> impl Iterator<Item = Range<usize>> {
        let Pieces { mut range, work, multiple, most } = pieces;
        let worthwhile = (SMALLEST_TASK / work.max(1)).max(1).next_multiple_of(multiple);
        std::iter::from_fn(move || {
            let wanted = (self.share() / work.max(1)).min(most);
            let length = if wanted >= range.len() { range.len() } else { wanted / multiple * multiple };
            let task = range.start..range.end.min(range.start + length.max(worthwhile));
            range.start = task.end;
            self.hand_out(task.len() * work);
            (!task.is_empty()).then_some(task)
        })
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// When the last task ends, if each goes to the core that is free first.
    fn finish(tasks: &[usize], speeds: &[f64]) -> f64 {
        let mut busy_until = vec![0.0_f64; speeds.len()];
        for &work in tasks {
            let core = (0..speeds.len()).min_by(|&a, &b| busy_until[a].total_cmp(&busy_until[b])).unwrap();
            busy_until[core] += work as f64 / speeds[core];
        }
        busy_until.into_iter().fold(0.0, f64::max)
    }

    #[test]
    fn slow_cores_delay_a_job_by_no_more_than_one_of_its_smallest_tasks() {
        let mut random = Rng::with_seed(1);
        let mut equal_tasks_fail = 0;
        for case in 0..500 {
            let speed = |_| [1.0, 1.0, 0.6, 1.0 / SLOWDOWN as f64][random.usize(..4)];
            let speeds: Vec<f64> = (0..1 + case % 24).map(speed).collect();
            let (work, most) = (random.usize(2_000..80_000), [8, 200, usize::MAX][case % 3]);
            let matrices: Vec<usize> = (0..random.usize(1..9)).map(|_| random.usize(1..1000)).collect();
            let total = matrices.iter().sum::<usize>() * work;

            let mut backlog = Backlog::new(total, speeds.len());
            let mut tasks = Vec::new();
            for panels in matrices {
                let cut: Vec<_> = backlog.cut(Pieces { range: 5..5 + panels, work, multiple: 4, most }).collect();
                assert!(cut.iter().cloned().flatten().eq(5..5 + panels), "case {case}");
                assert!(cut.iter().rev().skip(1).all(|task| task.len() % 4 == 0), "case {case}");
                assert!(cut.iter().all(|task| task.len() <= most.max(16)), "case {case}");
                tasks.extend(cut.iter().map(|task| task.len() * work));
            }
            assert_eq!(backlog.left(), 0);

            let limit = total as f64 / speeds.iter().sum::<f64>() + (SLOWDOWN * (SMALLEST_TASK + 4 * work)) as f64;
            assert!(finish(&tasks, &speeds) <= limit, "case {case}: {speeds:?}");
            let equal_tasks = vec![total / (2 * speeds.len()); 2 * speeds.len()];
            equal_tasks_fail += usize::from(finish(&equal_tasks, &speeds) > limit);
        }
        assert!(
            equal_tasks_fail > 250,
            "the limit is too lax: two equal tasks a thread miss it {equal_tasks_fail} times"
        );
    }

    #[test]
    fn tasks_stay_few_and_long() {
        let lengths = |threads| {
            let pieces = Pieces { range: 0..1024, work: 46_080, multiple: 4, most: usize::MAX };
            Backlog::new(1024 * 46_080, threads).cut(pieces).map(|task| task.len()).collect::<Vec<_>>()
        };
        assert_eq!(lengths(1), [1024]);
        let on_two = lengths(2);
        assert!(on_two.len() < 24 && on_two[0] == 256 && on_two.iter().rev().is_sorted(), "{on_two:?}");
    }
}
