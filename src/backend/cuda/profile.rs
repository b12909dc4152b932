//! Times launches between events, which the host does not wait for until the end.

use anyhow::Result;

use super::Cuda;
use super::driver::CudaEvent;
use crate::backend::{Backend, Profile, Workload};

pub struct TimedLaunch {
    name: String,
    work: Option<Workload>,
    start: CudaEvent,
    end: CudaEvent,
}

impl Cuda {
    /// Calls `launch`, and times it if a profile is being taken.
    pub(super) fn profiled<T>(
        &mut self,
        name: impl FnOnce() -> String,
        work: Option<Workload>,
        launch: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        // Taken out, so that launches within this one are not counted twice.
        let Some(mut launches) = self.profile.take() else { return launch(self) };
        let name = name();
        let start = CudaEvent::stamp(&self.stream)?;
        let result = launch(self)?;
        launches.push(TimedLaunch { name, work, start, end: CudaEvent::stamp(&self.stream)? });
        self.profile = Some(launches);
        Ok(result)
    }

    pub(super) fn read_profile(&mut self) -> Result<Profile> {
        self.synchronize()?;
        let mut profile = Profile::default();
        for TimedLaunch { name, work, start, end } in self.profile.take().unwrap_or_default() {
            profile.add(&name, end.seconds_since(&start)?, work);
        }
        Ok(profile)
    }
}
