//! Finds the base, the template and the quantisation that an adapter was trained with.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::ArgMatches;
use serde::de::DeserializeOwned;

use crate::backend::{DType, Device};
use crate::cli::base;
use crate::cli::flags::text;
use crate::cli::source::Source;
use crate::dist::ProcessGroup;
use crate::generation::{Generator, Limits};
use crate::model::{Architecture, Model, Spec, Storage, Trained};
use crate::report::Transfer;
use crate::store::adapter::SavedAdapter;
use crate::terminal::inert;
use crate::text::{Defaults, Template};
use crate::train::fetch::fetch_weights;
use crate::train::hardware::Hardware;

/// The default context length, and the shortest that it is halved to when memory is short.
const CONTEXTS: [usize; 2] = [4096, 256];

pub struct Loaded {
    pub device: Device,
    pub model: Model,
    pub generator: Generator,
    pub template: Template,
    /// `None` under `--no-adapter` too.
    pub adapter: Option<SavedAdapter>,
    pub base: PathBuf,
    /// The adapter's folder, or the model's.
    pub folder: PathBuf,
}

impl Loaded {
    /// With room to write up to `sequences` answers at once, as memory allows.
    pub fn open(matches: &ArgMatches, sequences: usize) -> Result<Self> {
        let named = text(matches, "adapter");
        let bare = matches.get_flag("no-adapter");
        let source = Source::open(matches, "no-adapter")?;
        let template = template(matches, &source)?;
        let folder = source.folder().to_owned();
        let Source { adapter, base_name, mut base, .. } = source;
        let architecture = Architecture::read(base.folder())?;

        let trained = adapter.as_ref().and_then(SavedAdapter::storage);
        let stated = base::stated_storage(matches, adapter.as_ref());
        let storage = stated.or(trained).unwrap_or(Storage::Dense);

        let hardware = Hardware::find(choice(matches, "device").context("it has a default")?)?;
        let mut device = hardware.open()?;
        let precision = choice(matches, "dtype");
        hardware.precision_note(precision).into_iter().for_each(|note| eprintln!("note: {note}"));
        let compute = hardware.generation_type(precision);
        let adapter = adapter.filter(|_| !bare);
        let spec = spec(adapter.as_ref(), &architecture, compute, storage)?;
        let limits = limits(matches, &hardware, &architecture, &spec, sequences)?;
        let summary = format!(
            "{}{}{}, {}, on {} in {}",
            base_name,
            if storage == Storage::Dense { "" } else { " in NF4" },
            adapter.as_ref().and(named).map(|name| format!(" with {name}")).unwrap_or_default(),
            match template.name() {
                "model" => "its own template".into(),
                name => format!("template {name}"),
            },
            hardware.name(),
            compute.name()
        );
        eprintln!("{}", inert(&summary, |_| None));

        fetch_weights(&mut base, &ProcessGroup::single())?;
        let (mut model, generator) = allocate(&mut device, &architecture, &spec, limits)?;
        let transfer = Transfer::default();
        let mut progress = |done, total| transfer.show("loading weights", done, total);
        model.load(&mut device, base.folder(), &mut progress)?;
        adapter.iter().try_for_each(|adapter| adapter.load(&mut device, &model))?;
        let base = base.folder().to_owned();
        Ok(Self { device, model, generator, template, adapter, base, folder })
    }
}

/// Parses a flag whose values are spelled as in an arguments file.
fn choice<T: DeserializeOwned>(matches: &ArgMatches, name: &str) -> Option<T> {
    serde_json::from_value(text(matches, name)?.into()).ok()
}

fn template(matches: &ArgMatches, source: &Source) -> Result<Template> {
    // Tokens that were added with the adapter mean nothing to the base alone.
    let home = if matches.get_flag("no-adapter") { source.base.folder() } else { source.folder() };
    let template = source.template(matches, home)?.with_context(|| {
        let folder = source.folder().display();
        format!("{folder} has no tokenizer, so the model cannot be given text")
    })?;
    let system = text(matches, "system").map(str::to_owned);
    let enable_thinking = matches.get_one::<bool>("enable-thinking").copied();
    Ok(template.with(Defaults { system, source_prefix: None, enable_thinking }))
}

fn spec(
    adapter: Option<&SavedAdapter>,
    architecture: &Architecture,
    compute: DType,
    storage: Storage,
) -> Result<Spec> {
    Ok(match adapter {
        Some(adapter) => Spec { storage, ..adapter.spec(architecture, compute)? },
        None => Spec {
            compute,
            storage,
            trained: Trained::Nothing,
            vocabulary: None,
            gradients: false,
            int8: false,
        },
    })
}

pub fn allocate(
    device: &mut Device,
    architecture: &Architecture,
    spec: &Spec,
    limits: Limits,
) -> Result<(Model, Generator)> {
    let model = Model::allocate(device, architecture.clone(), spec)?;
    let generator = Generator::allocate(device, &model, limits)?;
    device.reserve(&generator.extents(&model, None))?;
    Ok((model, generator))
}

/// All that [`allocate`] takes, with the hardware's own overhead.
pub fn needed_bytes(
    hardware: &Hardware,
    architecture: &Architecture,
    spec: &Spec,
    limits: Limits,
) -> Result<u64> {
    let mut dry = Device::dry();
    let (model, generator) = allocate(&mut dry, architecture, spec, limits)?;
    let extents = generator.extents(&model, None);
    let buffers = dry.memory().into_keys().flat_map(|purpose| dry.buffers(purpose));
    let buffers: u64 = buffers.map(|buffer| hardware.footprint(buffer.cols)).sum();
    Ok(buffers + hardware.scratch_bytes(&extents) + hardware.overhead().1)
}

/// The longest conversation that was asked for, or else that fits in memory. Further sequences get
/// part of what is left.
fn limits(
    matches: &ArgMatches,
    hardware: &Hardware,
    architecture: &Architecture,
    spec: &Spec,
    sequences: usize,
) -> Result<Limits> {
    let stated = matches.get_one::<u32>("context").map(|&tokens| tokens as usize);
    let mut context = stated.unwrap_or(architecture.context.min(CONTEXTS[0]));
    let available = hardware.available().unwrap_or(u64::MAX);
    loop {
        let needed = needed_bytes(hardware, architecture, spec, Limits::new(1, context))?;
        if needed <= available {
            let spare = (available - needed) / if hardware.uses_host_memory() { 4 } else { 2 };
            let all = Limits::new(sequences, context);
            return Ok(all.within(architecture, spec.compute, spare));
        }
        ensure!(
            stated.is_none() && context > CONTEXTS[1],
            "the model and a context of {context} tokens need {}, and {} has {}; try a smaller \
             --context, --base nf4 or another --device",
            ByteSize(needed),
            hardware.name(),
            ByteSize(available)
        );
        context /= 2;
    }
}
