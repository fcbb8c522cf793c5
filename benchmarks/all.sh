#!/usr/bin/env bash
# Prints every figure of docs/benchmarks.md, which also says what the arguments hold.
set -euo pipefail
read -ra peers <<< "${1:?set PEERS}"
script=${2:?set SCRIPT} data=${3:?set DATA} work=$4 here=$(dirname "$0")
granite=ibm-granite/granite-3.1-1b-a400m-instruct smol=HuggingFaceTB/SmolLM2-360M-Instruct gpt2=openai-community/gpt2

speed() {
    printf '\n%s\n' "$*"
    mkdir -p "$work/speed/${1##*/}"
    python "$here/speed.py" "${peers[@]/#/--peer=}" --script "$script" --text "$data/wiki.test.raw" \
        --tasks "$data/hellaswag_val_full.txt" --keep "$work/speed/${1##*/}" --model "$@"
}
synthetic() { [ -d "$work/$1" ] || python "$here/synthetic.py" "$work/$1" "${@:2}"; }
quality() {
    python "$here/quality.py" --programs "${peers[0]#*=}" --work "$work/quality" \
        --calibration "$data/calibration.txt" --text "$data/wiki.test.raw" "$@"
}

python "$here/peaks.py"
python "$here/scaling.py"
python "$here/agreement.py" --text "$data/wiki.test.raw"

speed $granite --chunks 16 --jobs "convert,direct:Q8_0$(printf ',quantize:%s' Q4_K_M Q6_K IQ4_XS Q4_0 Q8_0 TQ2_0 MXFP4_MOE)"
ggufsmith eval "$work/speed/${granite##*/}"/quantize-*-by-{ggufsmith,"${peers[0]%%=*}"}.gguf --base $granite \
    -f "$data/wiki.test.raw" --chunks 8
speed $granite --chunks 64 --jobs imatrix
speed $granite --chunks 8 --jobs eval:Q4_K_M,eval:Q2_K,generate:Q4_K_M
speed $granite --chunks 4 --jobs eval,eval:IQ2_M
speed $gpt2 --chunks 64 --jobs quantize:IQ3_S,quantize:IQ2_M,quantize:IQ1_S
speed $smol --chunks 8 --jobs imatrix,eval,eval:Q8_0,eval:Q4_K_M,generate:Q8_0
speed $smol --chunks 4 --jobs release
speed HuggingFaceTB/SmolLM2-135M-Instruct --chunks 1 --context 4096 --jobs eval:Q8_0,hellaswag:Q8_0,hellaswag

synthetic large && speed "$work/large" --jobs direct:Q4_K_M,convert
synthetic wide --layers 2 && speed "$work/wide" --chunks 4 --jobs quantize:Q4_K_M,imatrix,eval:Q4_K_M
for name in $(cd "$here" && python -c 'from layers import MODELS; print(*MODELS)'); do
    [ -d "$work/$name" ] || python "$here/layers.py" "$name" "$work/$name"
    speed "$work/$name" --chunks 4 --jobs imatrix,eval:Q4_K_M
done

layers() { [ -d "$work/$2" ] || python "$here/layers.py" "$1" "$work/$2" "${@:3}"; }
layers smollm3-3b smollm3-layer num_hidden_layers=1
layers qwen3.5-27b 27b-layer num_hidden_layers=1
layers qwen3.5-27b 27b-hollow num_hidden_layers=64 vocab_size=248320 --hollow
layers qwen3-next-80b 80b-layer num_hidden_layers=1
python "$here/cost.py" "$work/granite-1b" --programs "${peers[0]#*=}"
python "$here/cost.py" "$work/smollm3-layer" --programs "${peers[0]#*=}" --chunks 128
python "$here/critical_path.py" "$work/27b-layer" --whole "$work/27b-hollow"
python "$here/critical_path.py" "$work/qwen3-235b" --chunks 8
(ulimit -d 1500000; time ggufsmith release "$work/80b-layer" -t Q4_K_M --chunks 4 --eval-chunks 1 --max-kld 9 -o "$work/capped")
small="HuggingFaceTB/SmolLM2-135M-Instruct --eval-chunks 2"
python "$here/estimates.py" "$small --effort fast --chunks 8" "$small -t Q4_K_M --chunks 8 "{"-j 1","--effort best"} \
    "$small -t Q4_K_M --chunks 4 --device torch" "$work/granite-1b -t Q4_K_M,IQ3_XXS --chunks 16 --eval-chunks 4 --max-kld 9"

quality --models $gpt2 --presets IQ2_M,IQ3_XXS
quality --plot "$here/../docs/divergence.png"
quality --sides bundled --presets Q2_K,Q4_0,Q4_K_M
for text in code languages; do quality --sides llama.cpp,tuned,best --text "$data/$text.txt" --chunks 4; done
python "$here/techniques.py" --calibration "$data/calibration.txt" --text "$data/wiki.test.raw"
python "$here/type_speeds.py" --programs "${peers[0]#*=}"
python "$here/defaults.py" $granite --programs "${peers[0]#*=}" --work "$work/defaults" --calibration "$data/calibration.txt" \
    --text "$data/wiki.test.raw" 8 --text "$data/code.txt" 4 --text "$data/languages.txt" 4
